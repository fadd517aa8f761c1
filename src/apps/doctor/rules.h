#pragma once

#include <span>
#include <string_view>

namespace abreast::engine::doctor {

enum class Severity { error, warning, note };
enum class Certainty { certain, guess };

struct Rule {
  std::string_view code;
  Severity severity;
  Certainty certainty;
  std::string_view message;  // these two are formats
  std::string_view fix;
  // If a log's words are all that it takes: a regular expression, in which spaces count for
  // nothing.
  std::string_view signature;
};

// Within a severity, the most important comes first.
std::span<const Rule> rules();

}  // namespace abreast::engine::doctor
