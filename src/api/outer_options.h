#pragma once

#include <string>
#include <vector>

#include "api/options.h"

// How `abreast run` reaches the jobs that its program starts: through the environment, with a file
// in which they say that they have heard, and how they ended.
namespace abreast {

using WrittenOptions = std::vector<std::pair<std::string, std::string>>;

inline constexpr const char* kOuterVariable = "ABREAST_RUN";

std::string outer_text(const WrittenOptions& options, int receipt);

// They win over the program's own.
void apply_outer_options(Task task, Options& options);
void note_outer_status(int status);

}  // namespace abreast
