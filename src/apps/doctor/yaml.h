#pragma once

#include <string>
#include <vector>

#include "apps/doctor/pasted_text.h"
#include "base/error.h"

namespace abreast::engine::doctor {

// A value of a manifest, with its aliases and merges resolved.
struct Yaml {
  std::string key;   // that it stands under, in a map
  int64_t line = 0;  // of that key, or else its own
  std::string text;  // of a scalar
  bool is_map = false;
  std::vector<Yaml> children;

  // An empty value if there is none such.
  const Yaml& operator[](std::string_view name) const;
  bool exists() const { return line > 0; }
};

// The runs of lines that look like manifests, in YAML or JSON, whatever is around them.
std::vector<std::vector<Line>> find_manifests(const std::vector<Line>& lines);

class BadYaml : public Error {
 public:
  BadYaml(int64_t line, const std::string& problem)
      : Error(Failure::input, "{}", problem), line_(line) {}
  int64_t line() const { return line_; }

 private:
  int64_t line_;
};

// One document. It refuses any that is too deep, or that its aliases make too large.
Yaml parse_yaml(const std::vector<Line>& lines);

}  // namespace abreast::engine::doctor
