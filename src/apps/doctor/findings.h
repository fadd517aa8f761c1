#pragma once

#include <fmt/format.h>

#include <compare>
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

// A place in the logs, which no wrapping changes.
struct Position {
  int64_t file = 0;    // counted from 1
  int64_t offset = 0;  // in a SqueezedText of all of it

  auto operator<=>(const Position&) const = default;
};

struct Finding {
  const Rule* rule = nullptr;
  Severity severity = Severity::error;
  Certainty certainty = Certainty::certain;
  Evidence evidence;  // of the first time
  std::string message;
  std::string fix;
  int64_t count = 1;
  Position position;  // if a log's words showed it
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

  // The likeliest root of the trouble comes first. An error that says little, or that only follows
  // from another, becomes a note beside one that says more.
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
