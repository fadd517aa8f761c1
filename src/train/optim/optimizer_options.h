#pragma once

// Applies the job's options to an optimizer. `total_steps` is the length of the run, which a
// schedule spans unless it says otherwise. It is 0 if the length is not known.

#include "core/job/config.h"
#include "train/optim/optimizer.h"

namespace abreast::engine {

// What a model trains with if nothing names an optimizer.
inline constexpr const char* kDefaultOptimizer = "rmsprop";

// The same optimizer with one of its options replaced.
Settings with_option(const Settings& optimizer, const std::string& key, const Json& value);

Settings apply_optimizer_options(Settings optimizer, const ModelConfig& config,
                                 int64_t total_steps);

// The optimizer that the options name, or else `user`, which may be null.
OptimizerSpec choose_optimizer(const ModelConfig& config, std::shared_ptr<const UserOptimizer> user,
                               int64_t total_steps);

}  // namespace abreast::engine
