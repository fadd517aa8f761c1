#pragma once

// What a worker and its supervisor say to each other. The plan's first device is its lead, and
// speaks for all in whatever they know alike.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "cluster/selection.h"
#include "worker/job.h"

namespace abreast {

// It has its device, and waits for TestLinks.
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

// Of the table in which workers find each other.
struct Entry {
  std::string key;
  std::string value;
};

struct EntryWanted {
  std::string key;
};

// From the lead, once everything has been checked and before the first step. What only measuring
// can give is empty or 0 if the plan was pinned.
struct Planned {
  Settled settled;
  std::vector<std::string> summary;
  std::vector<DeviceRecord> devices;
  std::vector<Event> events;
  std::string plan_json;
  std::string profile_json;
  std::string explanation_text;
  std::string explanation_json;
  std::string classes_json;
  std::vector<std::pair<std::string, Range>> predictions;  // each output's bytes in the file
  bool has_statistics = false;  // if so, the micro-batch's size is part of the mathematics
  double predicted_samples_per_second = 0;
  double profile_seconds = 0;
  std::vector<LinkRecord> links;
  RunLayout layout;
};

struct Advanced {
  int64_t steps = 0;
  double samples_per_second = 0;
  Progress progress;
};

struct EpochEnded {
  EpochRecord record;
  std::string title;
  double seconds = 0;
};

// The lead has something to save, and waits for a Draft.
struct DraftWanted {
  std::optional<Position> checkpoint;  // nothing if it is the job's result, or for a review
  std::vector<DeviceUsage> usage;      // by worker, at that position
  bool is_for_review = false;
};

// The lead has closed the draft.
struct Saved {
  std::string problem;  // empty if all went well
  std::string config;   // of a trained model
};

// The lead waits for a Reply. For the last three kinds it has just saved the weights.
struct Review {
  enum class Kind { begin, step, epoch, stopped, result };
  Kind kind = Kind::begin;
  int64_t step = 0;
  int64_t steps_per_epoch = 0;
  int64_t last_step = 0;
  double learning_rate = 0;
  Scores scores;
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

using Message = std::variant<Ready, LinksPassed, LinkTimed, Traced, Entry, EntryWanted, Planned,
                             Advanced, EpochEnded, DeviceUsage, Event, DraftWanted, Saved, Review,
                             GpuSurvey, Failed, Finished>;

struct TestLinks {};

struct Draft {
  std::string path;  // empty if there is nowhere to write
};

// The workers agree among themselves on the step after which they do these.
struct Requests {
  bool checkpoint = false;
  bool stop = false;  // after a checkpoint

  bool operator==(const Requests&) const = default;
};

struct Reply {
  bool stops = false;
  std::optional<double> learning_rate;
  std::string report;  // to a review of the result
};

using Order = std::variant<TestLinks, Entry, Draft, Requests, Reply>;

std::string encode(const Message& message);
std::string encode(const Order& order);
Message decode_message(std::string_view bytes);
Order decode_order(std::string_view bytes);

}  // namespace abreast
