#pragma once

// The optimizers that have no kernel of their own, and are composed of LibTorch's operators.

#include "train/optim/update_rule.h"

namespace abreast::engine {

std::shared_ptr<const UpdateRule> make_adadelta(Settings& settings);
std::shared_ptr<const UpdateRule> make_adagrad(Settings& settings);
std::shared_ptr<const UpdateRule> make_adamax(Settings& settings);
std::shared_ptr<const UpdateRule> make_ftrl(Settings& settings);
std::shared_ptr<const UpdateRule> make_lion(Settings& settings);
std::shared_ptr<const UpdateRule> make_nadam(Settings& settings);
std::shared_ptr<const UpdateRule> make_schedule_free_adamw(Settings& settings);

}  // namespace abreast::engine
