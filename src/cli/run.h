#pragma once

#include "cli/arguments.h"

namespace abreast {

// `abreast run`. The program runs once, and each job that it starts takes these options. Returns
// the exit status.
int run_program(const Invocation& invocation);

}  // namespace abreast
