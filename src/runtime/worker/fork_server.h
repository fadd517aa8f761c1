#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <functional>

#include "base/environment.h"

namespace abreast::engine {

// If the supervisor has asked for it, this leaves behind a dormant copy of the process, from which
// it forks replacements for lost workers. Those need not load their libraries again, which takes
// seconds. Call it before the process starts a thread or opens a device.
//
// It returns in the caller, and again in each replacement, with the variables that it has set
// there. An interpreter gives its own `fork`.
Variables start_fork_server(const std::function<pid_t()>& fork = ::fork);

}  // namespace abreast::engine
