#pragma once

// What a supervisor asks of its workers. Both come from one build, so none of this is a stored
// format.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/endpoint.h"
#include "core/checkpoint/manifest.h"
#include "core/data/array.h"
#include "core/job/config.h"
#include "core/job/model_file.h"
#include "core/job/topology.h"
#include "core/plan/plan_file.h"

namespace abreast::engine {

// The last two are helper jobs. They need LibTorch, which a supervisor does not load.
enum class Task { train, evaluate, predict, plan, test_links, survey_gpus, use_torchrun_store };

// A file that the supervisor opened, and its workers inherit.
struct SharedFile {
  std::string name;
  int descriptor = -1;
};

struct DataSource {
  std::vector<SeriesSource> inputs;
  std::vector<SeriesSource> labels;
  std::vector<SeriesSource> weights;
  Samples samples;
};

// The part of a job that each host has its own copy of.
struct Files {
  ModelFile model;
  std::optional<ModelFile> pretrained;  // of weights
  std::optional<DataSource> data;       // a plan needs none
  std::optional<DataSource> validation;
  std::vector<std::string> classes;
  std::vector<std::string> notes;  // on how they were read
  SharedFile checkpoint;           // the state to go on from, if there is one
  SharedFile predictions;          // if every worker can write there
  SharedFile weights_copy;         // for a script that goes on with the trained model
};

// A plan as the workers follow it, so that after a restart they need not measure again.
struct CommittedPlan {
  StoredPlan stored;
  bool uses_all_cores = false;
  // The memory that it expects of each worker: 0 where it has no estimate, and empty if no other
  // plan may replace it.
  std::vector<int64_t> planned_bytes;
  bool has_local_statistics = false;  // if so, the micro-batch's size is part of the mathematics
};

// With a value, set the key; without one, wait for it.
struct StoreRequest {
  Endpoint store;
  std::string key;
  std::string value;
};

// What the supervisor settles anew each time that it starts the workers.
struct AttemptConfig {
  Topology topology;
  Transport transport = Transport::shared_memory;
  Position position;                       // of the checkpoint to resume from
  std::optional<CommittedPlan> committed;  // by an earlier attempt on the same devices
  std::map<int, int64_t> memory_caps;      // to plan within, on devices where memory has run out
  int64_t micro_batch_size = 0;            // that a checkpoint has pinned, or 0
  std::string checkpoint_path;             // by which a worker opens it
};

struct Job {
  Task task = Task::train;
  ModelConfig model;
  DataConfig data;
  TrainingConfig training;
  DeviceConfig devices;
  RecoveryConfig recovery;
  std::vector<std::string> given;  // the names of the options that the user set
  bool has_user_code = false;
  std::map<std::string, int64_t> backends;  // the calling script's torch.backends settings
  Files files;
  AttemptConfig attempt;
  StoreRequest store_request;

  // Planning counts, because it plans for training.
  bool trains() const { return task == Task::train || task == Task::plan; }
  bool resumes() const { return attempt.position.steps > 0; }
  bool was_given(std::string_view option) const;
  int64_t batch_size() const;
  // It is 0 if the planner may choose, or if the batch size is still open.
  int64_t micro_batch_size() const;
  // For data that comes in batches of its own. Throws if the user asked for another size.
  void settle_batch_size(int64_t size);
};

// Throws if the run in `folder` is past the last step already.
void check_position(int64_t steps, int64_t last_step, const std::string& folder);

std::string encode(const Job& job);
Job decode_job(std::string_view bytes);

}  // namespace abreast::engine
