#pragma once

#include "agent/run/preparation.h"
#include "apps/cli/arguments.h"

namespace abreast::engine {

// `abreast run`. Returns the exit status.
//
// Only the program can show which kind it is. So it starts as rank 0, with torchrun's variables. If
// it starts a job of Abreast's, those are taken back. If it calls init_process_group(), the other
// ranks are started beside it. With any of torchrun's flags, all start at once.
int run_program(const Invocation& invocation, const Environment& environment);

}  // namespace abreast::engine
