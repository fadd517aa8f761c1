#pragma once

#include "worker/callback_client.h"
#include "worker/job.h"
#include "worker/loops.h"

namespace abreast {

struct Lesson {
  Loops& loops;
  const Source& data;
  const Source* validation;
  const Objective& objective;
  Optimizer& optimizer;
  SaveWeights save_result;
  CallbackAccess access;
  std::function<void()> check_replicas;
};

// Trains from the job's position to its last step, with its validation, checkpoints, monitoring and
// reviews. Every worker of the plan calls it. Returns false if it was asked to stop, and has left a
// checkpoint to go on from.
bool fit(const Job& job, const Lesson& lesson);

// The gauge that the job monitors, and its name in the history. Throws if there is none such.
std::pair<Gauge, std::string> monitored(const Monitoring& monitoring, const Objective& objective,
                                        bool has_validation);

}  // namespace abreast
