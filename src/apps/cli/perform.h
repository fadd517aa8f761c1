#pragma once

#include <functional>

#include "apps/cli/arguments.h"
#include "core/report/console.h"

// What a command does once its arguments are read.
namespace abreast::engine {

// Returns what goes to standard output.
std::string perform(Invocation invocation, const std::vector<std::string>& worker_command,
                    Console& console);

// Runs `work` as the whole of this process' business: prints its result or its error, and returns
// the exit status.
int exit_status(const std::function<std::string(Console&)>& work);

// Supervises a program that is its own worker, and exits.
[[noreturn]] void supervise_program(const std::vector<std::string>& command,
                                    const std::function<Invocation()>& read_options);

}  // namespace abreast::engine
