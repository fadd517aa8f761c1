#pragma once

// What a supervisor asks of its workers. Both come from one build, so none of this is a stored
// format.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <algorithm>
#include "checkpoint/manifest.h"
#include "cluster/endpoint.h"
#include "cluster/roster.h"
#include "data/array.h"
#include "keras/archive_file.h"
#include "keras/overrides.h"
#include "plan/placement.h"
#include "plan/plan_file.h"
#include "plan/request.h"
#include "worker/monitor.h"

namespace abreast {

// The last two are errands: they need LibTorch, which a supervisor does not load.
enum class Task { train, evaluate, predict, plan, test_links, survey_gpus, use_torchrun_store };

// A file that the supervisor opened, and its workers inherit.
struct SharedFile {
  std::string name;
  int descriptor = -1;
};

struct TextFile {
  std::string name;
  std::string text;
};

struct DataSource {
  std::vector<SeriesSource> inputs;
  std::vector<SeriesSource> labels;
  std::vector<SeriesSource> weights;
  Samples samples;
};

// The part of a job that each host has its own copy of.
struct Files {
  keras::ModelSource model;
  std::optional<keras::ModelSource> donor;  // of weights
  std::optional<DataSource> data;           // a plan needs none
  std::optional<DataSource> validation;
  std::vector<std::string> classes;
  std::vector<std::string> notes;  // on how they were read
  SharedFile checkpoint;           // the state to go on from, if there is one
  SharedFile predictions;          // if every worker can write there
  SharedFile weights_copy;         // for a script that goes on with the trained model
};

// A plan as the workers follow it, so that after a restart they need not measure again.
struct Settled {
  StoredPlan stored;
  bool uses_all_cores = false;
  // The memory that it expects of each worker: 0 where it has no estimate, and empty if no other
  // plan may replace it.
  std::vector<int64_t> planned_bytes;
};

struct Planning {
  PlanRequest request;  // as far as it is known without the model
  std::vector<PlaceRule> rules;
  std::vector<int64_t> memory_limits;  // by device, with 0 for what is free; empty if none is set
  std::map<int, int64_t> memory_caps;  // to plan within, on devices where memory has run out
  std::optional<Device> all_cores;     // which may replace the devices
  std::optional<TextFile> plan;
  std::optional<TextFile> profile;
  std::optional<Settled> settled;
};

// With a value, set the key; without one, wait for it.
struct StoreErrand {
  Endpoint store;
  std::string key;
  std::string value;
};

// When the lead asks its supervisor how to go on.
enum class Reviews { none, when_stopped, each_epoch, each_step };

struct Job {
  Task task = Task::train;
  Roster roster;
  Transport transport = Transport::shared_memory;
  Planning planning;
  Files files;
  keras::Overrides overrides;
  bool has_own_code = false;
  std::vector<std::string> given;  // the names of the options that the user set
  Reviews reviews = Reviews::none;
  std::optional<int64_t> epochs;
  std::optional<int64_t> steps;
  // These two are for data that only the workers have.
  std::optional<double> validation_split;
  std::optional<int64_t> micro_batches;
  uint64_t seed = 0;
  bool shuffle = false;
  bool traces = false;
  std::vector<std::string> class_weights;
  Monitoring monitoring;
  keras::SaveFormat save_format = keras::SaveFormat::keras;
  bool packs_predictions = false;         // into one .npz
  int64_t steps_between_validations = 0;  // 0 for only at each epoch's end
  int64_t steps_between_checkpoints = 0;  // 0 if the supervisor will ask for them
  Position position;                      // of the checkpoint
  StoreErrand errand;

  int64_t last_step(int64_t steps_per_epoch) const {
    const int64_t whole = epochs.value_or(1) * steps_per_epoch;
    return epochs ? std::min(whole, steps.value_or(whole)) : steps.value_or(whole);
  }
  bool was_given(std::string_view option) const { return std::ranges::count(given, option) > 0; }
};

// Throws if the run in `folder` is past the last step already.
void check_position(int64_t steps, int64_t last_step, const std::string& folder);

std::string encode(const Job& job);
Job decode_job(std::string_view bytes);

}  // namespace abreast
