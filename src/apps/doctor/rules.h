#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace abreast::engine::doctor {

enum class Severity { error, warning, note };
enum class Certainty { certain, guess };

// How near an error is to the root of a failure. One fault usually brings several errors.
enum class Depth {
  setup,      // a fault of a manifest or a host, which explains whatever the job then printed
  cause,      // says why the job failed
  symptom,    // says what failed, but not why
  vague,      // says only that something failed
  aftermath,  // is printed because another process failed
};

// Words of a log that show a rule's fault. The three are regular expressions, as Scanner takes
// them.
struct Signature {
  std::string_view words;
  Certainty certainty = Certainty::guess;
  bool may_pass = false;    // it counts only if no training step follows
  std::string_view needs;   // if given, it counts only if the logs have this too
  std::string_view unless;  // and only if they do not have this
};

struct Rule {
  std::string_view code;
  Severity severity = Severity::error;
  Depth depth = Depth::setup;
  Certainty certainty = Certainty::certain;  // when code adds the finding, and not a signature
  std::string_view message;                  // these two are formats
  std::string_view fix;
  std::vector<Signature> signatures;
};

// Those of the files in rules/, whose format docs/doctor.md describes.
std::span<const Rule> rules();

}  // namespace abreast::engine::doctor
