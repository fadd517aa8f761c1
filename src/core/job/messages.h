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
  double predicted_samples_per_second = 0;
  double profile_seconds = 0;
  std::vector<LinkRecord> links;
  RunLayout layout;
  // How training's state comes back after a fault.
  enum class Redundancy { none, replicated, divided } redundancy = Redundancy::none;
  int64_t state_bytes = 0;  // about the size of a checkpoint
  // Whether a device is idle for being slow or full, which it may not stay.
  bool has_handicapped_device = false;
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
  bool is_optional = false;  // the checkpoint is only what the supervisor asked for
  double spent_seconds = 0;  // on it so far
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
  std::string callbacks;     // their own state, at the beginning of a run that resumes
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

// The answer to DumpStacks.
struct Stacks {
  std::string text;
  bool is_deadlocked = false;
};

// The end of the last step that a replica has committed, and what the attempt had done by then.
struct StepMark {
  Position position;
  std::vector<EpochEnded> epochs;
  std::vector<int64_t> samples;  // by worker
  int64_t micro_batch_size = 0;  // as a manifest has it
  int64_t state_bytes = 0;
};

// After an Abort, the worker has stopped where it waited for the others. It waits for a StagingFile
// in which to save the state of its mark, or for an empty one.
struct Paused {
  std::optional<StepMark> mark;
};

// It has let go of the aborted attempt, and waits for an Assignment.
struct Idle {};

using WorkerMessage =
    std::variant<Ready, LinksPassed, LinkTimed, Traced, Entry, EntryWanted, PlanReport,
                 ProgressUpdate, EpochEnded, DeviceUsage, Event, StagingFileRequest, Saved,
                 CallbackRequest, Division, GpuSurvey, Failed, Finished, Stacks, Paused, Idle>;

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

struct DumpStacks {
  bool only_if_deadlocked = false;
};

// The attempt is over, and none of its collectives will end.
struct Abort {};

// A part in the next attempt, on the same device.
struct Assignment {
  int id = 0;
  std::string job_path;
};

using SupervisorMessage = std::variant<TestLinks, Entry, StagingFile, Requests, CallbackReply,
                                       DumpStacks, Abort, Assignment>;

std::string encode(const Manifest& manifest);
Manifest decode_manifest(std::string_view bytes);
std::string encode(const WorkerMessage& message);
std::string encode(const SupervisorMessage& order);
WorkerMessage decode_worker_message(std::string_view bytes);
SupervisorMessage decode_supervisor_message(std::string_view bytes);

}  // namespace abreast::engine
