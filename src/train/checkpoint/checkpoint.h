#pragma once

// A checkpoint's tensors. Each is stored whole, in its logical layout, so that nothing in the file
// depends on the plan.

#include "core/checkpoint/safetensors.h"
#include "core/job/job.h"
#include "runtime/executor/model_part.h"
#include "train/checkpoint/best_weights.h"
#include "train/optim/optimizer.h"

namespace abreast::engine {

// By name.
using ByteTensors = std::map<std::string, std::string>;
inline constexpr const char* kObjectsTensor = "own/objects";
inline constexpr const char* kCallbacksTensor = "own/callbacks";

// Throws in every worker of the plan if any has a weight that is not finite.
void check_finite(const ModelPart& model);

// Each worker reads only what it holds.
void load_checkpoint(const SharedFile& file, const ModelPart& model, Optimizer& optimizer,
                     const BestWeights* best);

// Every worker of the plan calls it. They write into the page cache, and leave the rest to
// the supervisor, so training goes on while the disk works unless memory is short. A disk that is
// full costs the checkpoint, but not the run.
// `wanted` has the position.
void save_checkpoint(const ModelPart& model, const Optimizer& optimizer, const BestWeights* best,
                     StagingFileRequest wanted, const ByteTensors& others = {});
// Writes the same file from one replica, with no collective. It throws after any problem.
void save_replica(const ModelPart& model, const Optimizer& optimizer, const BestWeights* best,
                  const ByteTensors& others, int descriptor);

// Saves the model's tensors under their own names, `others` in place of any of the same names, and
// the state of `optimizer` unless that is null. Every worker of the plan calls it, and only the
// leader has a descriptor.
void save_model(const ModelPart& part, const std::map<std::string, at::Tensor>& others,
                const TensorFile::Notes& notes, const UserOptimizer* optimizer, int descriptor);
TensorFile::Tensor file_entry(const Parameter& parameter);
// Fills a run of the parameter `id`, which may be a part of the tensor `name`.
void read_parameter(const TensorFile& file, const std::string& name, const Graph& graph,
                    ParameterId id, const StateRun& run);

// Has the plan's workers save into a staging file of the supervisor's, and returns that file in the
// leader.
using SaveWeights = std::function<Saved(int descriptor)>;
Descriptor save_to_supervisor(Worker& worker, const StagingFileRequest& wanted,
                              const SaveWeights& save);

// Copies the leader's file into the weights' copy of each task that has a worker in the plan.
void spread_file(const Job& job, const Worker& worker, int descriptor);

// Opens the file that a supervisor has offered.
Descriptor open_staging_file(const StagingFile& staging_file);

}  // namespace abreast::engine
