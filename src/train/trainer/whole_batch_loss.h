#pragma once

#include "runtime/executor/executor.h"
#include "train/loss/objective.h"

// The way to score a batch that is right for any loss, and is slow: every replica is given all the
// outputs, and scores them as one device would.
namespace abreast::engine {

// Whether a loss must be scored in that way in a step that shares its batch like this.
bool needs_gathered_outputs(const LossTraits& loss, const Sharing* sharing);

struct UnscoredPart {
  Executor::Part part;
  Targets targets;  // empty if it has no samples
};

// Takes all of this replica's parts, and returns a score for each. The sums and the parameters'
// gradients are in that of the part with the batch's first sample. All replicas call it.
std::vector<Objective::Score> score_gathered(const Objective& objective, const Step& step,
                                             const std::vector<UnscoredPart>& parts,
                                             const Tensors& all_labels, c10::Device device);

}  // namespace abreast::engine
