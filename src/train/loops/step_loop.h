#pragma once

#include <functional>
#include <memory>

#include "train/data/loader.h"
#include "train/trainer/trainer.h"

namespace abreast::engine {

// `trained` is the objective if these are training steps, and otherwise null.
std::unique_ptr<Loader> make_loader(ModelPart& model, Batches& batches, Range steps,
                                    const Objective* trained);

// Takes the steps from the worker's own up to `end`, which must lie in the same epoch. It calls
// `after_step` after each, unless that is empty, and returns false as soon as that does.
bool run_steps(Trainer& trainer, Batches& batches, int64_t end,
               const std::function<void(BatchShape, const FetchSlice&)>& take_step,
               const std::function<bool()>& after_step = {});

}  // namespace abreast::engine
