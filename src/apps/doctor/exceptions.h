#pragma once

#include <map>
#include <span>

#include "apps/doctor/scanner.h"

namespace abreast::engine::doctor {

// What logs show of Python's exceptions, each in the order of the logs.
struct Tracebacks {
  std::span<const Hit> frames;
  std::span<const Hit> endings;  // words such as "Error:", which name one
  std::span<const Hit> ignored;  // where Python says that it ignores one
};

// The first exception that no rule knows and no earlier error explains, or null. Most jobs that
// fail on several devices fail for such an ordinary reason, under pages of the launcher's errors.
const Hit* first_unknown_exception(const Tracebacks& tracebacks,
                                   const std::map<Position, Depth>& errors);

// "KeyError: 'label'", from the line of such a hit.
std::string exception_text(const Hit& hit);

}  // namespace abreast::engine::doctor
