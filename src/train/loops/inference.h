#pragma once

// The loops that go through a data set once and change no weight.

#include "train/trainer/trainer.h"

namespace abreast::engine {

// Scores the data between two training steps. It goes on serving requests for checkpoints, and
// returns nothing if the job is asked to stop.
std::optional<Scores> validate(Trainer& trainer, const Source& data);

void evaluate(Trainer& trainer, const Source& data);

// Writes the outputs to the job's file of predictions.
void predict_to_file(Trainer& trainer, const Source& data, int64_t samples);

// Writes nothing, for data whose batches have hooks that take the outputs.
void predict_to_hooks(Trainer& trainer, const Source& data);

}  // namespace abreast::engine
