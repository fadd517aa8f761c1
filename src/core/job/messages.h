#pragma once

// The messages between a worker and its supervisor. The plan's first device is its leader, which
// alone reports what all workers know alike.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "core/hardware/gpu.h"
#include "core/job/job.h"

namespace abreast::engine {

// The worker has opened its device, and waits for TestLinks.
struct Ready {};

// From worker 0, once every worker has found its links sound.
struct LinksPassed {
  double all_reduce_bytes_per_second = 0;
};

struct LinkTimed {
  int peer = -1;  // for an all-reduce
  int64_t bytes = 0;
  double seconds = 0;
};

struct Traced {
  std::vector<Span> spans;
};

// An entry of the key-value store in which workers find each other.
struct Entry {
  std::string key;
  std::string value;
};

struct EntryWanted {
  std::string key;
};

// From the leader, once everything has been checked and before the first step. What only measuring
// can give is empty or 0 if the plan was pinned.
struct PlanReport {
  CommittedPlan committed;
  std::vector<std::string> summary;
  std::vector<DeviceRecord> devices;
  std::vector<Event> events;
  std::string plan_json;
  std::string profile_json;
  std::string explanation_text;
  std::string explanation_json;
  std::string classes_json;
  std::vector<std::pair<std::string, Range>> predictions;  // each output's bytes in the file
  bool has_local_statistics = false;  // if so, the micro-batch's size is part of the mathematics
  double predicted_samples_per_second = 0;
  double profile_seconds = 0;
  std::vector<LinkRecord> links;
  RunLayout layout;
};

struct ProgressUpdate {
  int64_t steps = 0;
  double samples_per_second = 0;
  Progress progress;
};

struct EpochEnded {
  EpochRecord record;
  std::string title;
  double seconds = 0;
};

// The leader has something to save, and waits for a StagingFile.
struct StagingFileRequest {
  std::optional<Position> checkpoint;  // nothing if it is the job's result, or for callbacks
  std::vector<DeviceUsage> usage;      // by worker, at that position
  bool is_for_callback = false;
};

// The leader has closed the staging file.
struct Saved {
  std::string problem;  // empty if all went well
  std::string config;   // of a trained model
};

// The leader waits for a CallbackReply.
struct CallbackRequest {
  enum class Kind {
    begin,  // these four are for callbacks
    step,
    epoch,
    end,
    stopped,     // by a signal
    checkpoint,  // it wants the callbacks' own state
    file,        // it wants a piece of the file that went with the last reply
    result,      // it has saved the trained weights
    salvage,     // it has saved the best weights, and is about to fail
  };
  Kind kind = Kind::begin;
  int64_t step = 0;
  int64_t steps_per_epoch = 0;
  int64_t last_step = 0;
  double learning_rate = 0;
  Scores scores;
  bool has_weights = false;  // it has just saved them
  std::string objects;       // the state of a program's, if it has weights
  int64_t offset = 0;        // of a piece
};

struct Failed {
  Failure failure = Failure::internal;
  std::string message;
  std::string hint;
  int64_t step = 0;
  bool caused_by_peer = false;
  bool is_common = false;  // it would have been the same on any device
  int other_end = -1;      // of a link that corrupts
  std::optional<int64_t> planned_bytes;
};

// A worker that exits without this or Failed has failed, whatever its status.
struct Finished {};

using WorkerMessage =
    std::variant<Ready, LinksPassed, LinkTimed, Traced, Entry, EntryWanted, PlanReport,
                 ProgressUpdate, EpochEnded, DeviceUsage, Event, StagingFileRequest, Saved,
                 CallbackRequest, Division, GpuSurvey, Failed, Finished>;

struct TestLinks {};

struct StagingFile {
  std::string path;  // empty if there is nowhere to write
};

// The workers agree among themselves on the step after which they do these.
struct Requests {
  bool checkpoint = false;
  bool stop = false;  // after a checkpoint

  bool operator==(const Requests&) const = default;
};

struct CallbackReply {
  bool stops = false;
  std::optional<double> learning_rate;
  std::string report;        // in reply to a request of the kind `result`
  int64_t weights_step = 0;  // the next whose callbacks must have the weights
  // What callbacks have changed, if anything.
  int64_t file_bytes = 0;  // of a file with the weights, or for a checkpoint their own state
  std::string objects;
  std::string optimizer;
  std::string bytes;  // a piece of that file
};

using SupervisorMessage = std::variant<TestLinks, Entry, StagingFile, Requests, CallbackReply>;

std::string encode(const WorkerMessage& message);
std::string encode(const SupervisorMessage& order);
WorkerMessage decode_worker_message(std::string_view bytes);
SupervisorMessage decode_supervisor_message(std::string_view bytes);

}  // namespace abreast::engine
