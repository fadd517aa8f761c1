#pragma once

#include <abreast/arguments.h>

#include "agent/run/options.h"

// What the first run of a C++ program needs, to start itself on each device.
namespace abreast::engine {

std::vector<std::string> own_command();

Options read_options(const Arguments& arguments, Task task = Task::train);

}  // namespace abreast::engine
