#pragma once

#include "apps/cli/arguments.h"

namespace abreast::engine {

// `abreast run`. The program runs once, and each job that it starts takes these options. Returns
// the exit status.
int run_program(const Invocation& invocation);

}  // namespace abreast::engine
