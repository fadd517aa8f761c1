#pragma once

#include "train/data/job_data.h"
#include "train/trainer/trainer.h"

namespace abreast::engine {

// Throws if fit() could not do what the job asks. This needs no plan, so it can come before any
// time goes in measuring.
void check_fit(Trainer& trainer, const JobData& data);

// Trains from the job's position to its last step, with validation, checkpoints, early stopping and
// callbacks. Returns false if the job was asked to stop, and has left a checkpoint to resume from.
bool fit(Trainer& trainer, const JobData& data);

}  // namespace abreast::engine
