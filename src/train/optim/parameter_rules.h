#pragma once

// The optimizers whose update of one weight depends on the rest of its parameter.

#include "train/optim/update_rule.h"

namespace abreast::engine {

std::shared_ptr<const UpdateRule> make_adafactor(Settings& settings);
std::shared_ptr<const UpdateRule> make_lamb(Settings& settings);
std::shared_ptr<const UpdateRule> make_muon(Settings& settings);

}  // namespace abreast::engine
