#pragma once

// The commands that only look. Each returns what goes to standard output.

#include "agent/run/preparation.h"
#include "apps/cli/arguments.h"

namespace abreast::engine {

struct Examination {
  std::string text;
  bool has_error = false;
};

Examination consult_doctor(const Invocation& invocation, const Environment& environment);

// It also brings the run's report.html up to date.
std::string show_run(const Invocation& invocation, Console& console);

}  // namespace abreast::engine
