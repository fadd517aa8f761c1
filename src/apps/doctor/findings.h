#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <vector>

#include "apps/doctor/rules.h"

namespace abreast::engine::doctor {

struct Evidence {
  std::string file;  // empty for this host
  int64_t line = 0;
  std::string text;
};

struct Finding {
  const Rule* rule = nullptr;
  Evidence evidence;  // of the first time
  std::string message;
  std::string fix;
  int64_t count = 1;
  // If one word on that line is certain to be wrong: it, and the right one.
  std::string wrong_word;
  std::string right_word;
};

class Findings {
 public:
  // The arguments fill the rule's message and fix. A repeat is only counted.
  template <typename... Arguments>
  Finding& add(std::string_view code, Evidence evidence, const Arguments&... arguments) {
    return add_formatted(code, std::move(evidence), fmt::make_format_args(arguments...));
  }

  // The most important first.
  std::vector<Finding> sorted() const;
  bool has_error() const;
  // How many have been added, with repeats.
  int64_t total() const { return total_; }

 private:
  Finding& add_formatted(std::string_view code, Evidence evidence, fmt::format_args arguments);

  std::vector<Finding> all_;
  int64_t total_ = 0;
};

}  // namespace abreast::engine::doctor
