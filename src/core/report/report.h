#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/report/division.h"

namespace abreast::engine {

// The loss and the metrics by their Keras names, in order.
using Scores = std::vector<std::pair<std::string, double>>;

struct EpochRecord {
  int64_t epoch = 0;  // counts from 1
  Scores scores;      // the validation's have "val_" before their names
};

// Samples and times cover the training steps, without validation.
struct DeviceUsage {
  int64_t samples = 0;
  std::vector<std::string> layers;
  int64_t weight_bytes = 0;
  int64_t peak_memory_bytes = 0;    // tensors and communication buffers on the device
  int64_t peak_resident_bytes = 0;  // the worker's whole process, in host memory
  double compute_seconds = 0;
  double wait_seconds = 0;
  double input_seconds = 0;
};

inline constexpr int kOutlinedSteps = 4;
inline constexpr int kTracedSteps = 100;

// A stretch of one device's time.
struct Span {
  std::string activity;  // "compute", "wait" or "input"
  std::string name;      // of the layer or the collective
  int64_t step = 0;
  double begin = 0;
  double seconds = 0;
};

struct DeviceRecord {
  int id = 0;
  std::string name;
  std::string host;
  int64_t memory_limit_bytes = 0;
  int64_t predicted_memory_bytes = 0;  // 0 if the plan was pinned
  DeviceUsage usage;
  std::vector<Span> timeline;  // of a few steps
};

struct LinkRecord {
  int from = 0;
  int to = 0;
  double latency_seconds = 0;
  double bytes_per_second = 0;
};

// What the verdict needs to know of the plan.
struct RunLayout {
  int64_t stages = 1;
  bool is_pinned = false;
  bool fits_one_device = true;
  double single_samples_per_second = 0;  // these two are 0 if they are not known
  int64_t paying_batch_size = 0;         // with which an idle device would be used
};

struct RunVerdict {
  // "compute", "input", "link", "slow_device", "pipeline_bubble", "small_batch" or "undivided_work"
  std::string bottleneck;
  std::string device;
  std::string evidence;
  std::string change;
  std::optional<double> speed_up;  // nothing if no single device can hold the model
  bool is_measured = false;
};

struct Event {
  std::string kind;
  std::string device;  // empty if it concerns the whole job
  int64_t step = 0;
  std::string message;
};

struct RunReport {
  std::string status = "finished";  // or "running", "interrupted" or "failed"
  int64_t steps = 0;
  int64_t batch_size = 0;
  int64_t micro_batch_size = 0;
  uint64_t seed = 0;
  std::string transport;
  double samples_per_second = 0;
  double predicted_samples_per_second = 0;  // these two are 0 if the plan was pinned
  double profile_seconds = 0;
  double link_test_seconds = 0;  // of the last that passed
  std::vector<EpochRecord> history;
  std::vector<double> epoch_seconds;  // apart from the history, which repeats bit for bit
  std::vector<DeviceRecord> devices;
  std::vector<Event> events;
  std::vector<LinkRecord> links;     // empty if the plan was made without measuring
  double link_bytes_per_second = 0;  // of the link test's all-reduce
  RunLayout layout;
  Division division;                  // it has no steps unless a user's code ran on several devices
  std::optional<RunVerdict> verdict;  // of training
  double start_time = 0;              // in seconds since 1970
};

// Where a run stands, for whoever watches it.
struct Progress {
  std::string title;  // "epoch 2/12", "evaluate"
  int64_t step = 0;   // within that
  int64_t steps = 0;
  double samples_per_second = 0;
  double seconds = 0;  // since that began
  Scores scores;
};

}  // namespace abreast::engine
