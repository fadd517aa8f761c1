#pragma once

#include <string>
#include <vector>

#include "agent/run/options.h"

// `abreast run` passes its options to the jobs that its program starts through the environment.
// They write back to a receipt file, to show that they got the options, and how they ended.
namespace abreast::engine {

using WrittenOptions = std::vector<std::pair<std::string, std::string>>;

inline constexpr const char* kOuterVariable = "ABREAST_RUN";
// It also gives the program torchrun's variables, and this one says how to take them back.
inline constexpr const char* kRankVariable = "ABREAST_RANK";

std::string outer_text(const WrittenOptions& options, int receipt);

// These options win over the program's own.
void apply_outer_options(Task task, Options& options);
void note_outer_status(int status);

}  // namespace abreast::engine
