#pragma once

// The five parts of a job that a user chooses. Each option is parsed straight into one of their
// members, and the defaults are here and nowhere else.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/precision.h"
#include "core/hardware/device.h"
#include "core/hardware/transport.h"
#include "core/job/deadlines.h"
#include "core/job/monitor.h"
#include "core/plan/placement.h"
#include "core/plan/plan.h"

namespace abreast::engine {

enum class SaveFormat { keras, h5, safetensors };  // the last is for models that are code

// What the user wants in place of the model's own optimizer, loss, metrics and precision.
struct ModelConfig {
  std::optional<std::string> optimizer;
  std::optional<double> learning_rate;
  std::optional<std::string> schedule;  // "CosineDecay(decay_steps=1000)"
  std::optional<std::pair<std::string, double>> clipping;
  double larc = 0;
  bool shows_gradient_norm = false;
  // Each of these lists applies to every output, to each in turn, or to one as "name=value".
  std::vector<std::string> losses;
  std::vector<std::string> loss_weights;
  std::optional<std::vector<std::string>> metrics;
  std::vector<std::string> class_weights;
  std::vector<std::string> frozen;
  std::vector<std::string> undecayed;  // weights, by their paths in a Keras file
  std::optional<Precision> precision;
  bool has_half_gradients = false;
  bool returns_states = false;  // of stateful layers, after inference
  SaveFormat save_format = SaveFormat::keras;
};

struct DataConfig {
  static constexpr int64_t kTrainingBatch = 32;
  static constexpr int64_t kInferenceBatch = 256;

  // The global batch size. It stays open until the workers start if only they have the data.
  std::optional<int64_t> batch_size;
  bool shuffle = true;
  std::optional<double> validation_split;
  bool packs_predictions = false;  // into one .npz file
};

// How often the leader asks its supervisor to run the user's callbacks.
enum class CallbackLevel { none, when_stopped, each_epoch, each_step };

struct TrainingConfig {
  std::optional<int64_t> epochs;
  std::optional<int64_t> steps;
  int64_t initial_epoch = 0;  // how many of the epochs lie before this job
  uint64_t seed = 0;
  int64_t validation_epochs = 1;
  int64_t validation_interval = 0;  // in steps; 0 for only at the end of each epoch
  // In place of one pass over the data.
  std::optional<int64_t> steps_per_epoch;
  std::optional<int64_t> validation_steps;
  bool validates_averages = false;  // of the weights, as Keras' SwapEMAWeights does
  Monitoring monitoring;
  CallbackLevel callback_level = CallbackLevel::none;
  bool traces = false;

  int64_t last_step(int64_t steps_per_pass) const;
  // Those that need data to validate on, each with whether it was given.
  std::vector<std::pair<bool, const char*>> validation_options() const {
    return {{validation_interval > 0, "--validate-every"},
            {validation_epochs > 1, "--validation-freq"},
            {validation_steps.has_value(), "--validation-steps"}};
  }
};

struct TextFile {
  std::string name;
  std::string text;
};

// The devices to use, and the parts of the plan that the user has pinned.
struct DeviceConfig {
  std::vector<Device> named;   // empty for all
  std::vector<double> shares;  // a weight for each device; empty to leave them to the planner
  bool even_shares = false;
  std::vector<int64_t> memory_limits;  // for all devices or for each, with 0 for what is free
  std::vector<PlaceRule> placement;
  std::optional<int64_t> micro_batches;
  std::optional<BatchNorm> batch_norm;
  std::optional<Transport> transport;
  std::optional<TextFile> plan;
  std::optional<TextFile> profile;
  std::optional<Device> all_cores;  // one device that the planner may use in place of the others
};

struct RecoveryConfig {
  bool overwrite = false;
  std::optional<Seconds> checkpoint_interval;
  int64_t checkpoint_steps = 0;  // between checkpoints; 0 if the supervisor asks for them
  Deadlines deadlines;
  int max_restarts = 10;
  std::optional<int> min_hosts;
  bool forget_links = false;
};

}  // namespace abreast::engine
