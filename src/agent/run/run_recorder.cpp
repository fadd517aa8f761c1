#include "agent/run/run_recorder.h"

#include <algorithm>

#include "agent/run/checkpoint_folder.h"
#include "base/text.h"
#include "core/report/table.h"
#include "core/report/verdict.h"

namespace abreast::engine {

RunRecorder::RunRecorder(const Job& job, Console& console)
    : task_(job.task),
      has_callbacks_(job.training.callback_level >= CallbackLevel::each_epoch),
      console_(console),
      report_{.batch_size = job.batch_size(), .seed = job.training.seed} {
  report_.start_time = Seconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void RunRecorder::note(Event event) {
  const auto is = [&](const char* kind) { return event.kind == kind; };
  const bool is_note = is("note") || is("advice") || is("rebalanced") || is("resumed") ||
                       is("restarted") || is("monitor") || is("slow") || is("stacks") ||
                       is("chief");
  // These kinds of event name the device in their own text, or are printed by whoever catches the
  // error.
  const bool names_device = !event.device.empty() && !is("fault") && !is("replanned");
  if (!is("error") && !is("interrupted")) {
    console_.say(fmt::format("{}: {}{}", is_note ? "note" : "warning",
                             names_device ? event.device + ": " : "", event.message));
  }
  report_.events.push_back(std::move(event));
}

void RunRecorder::note_once(const Event& event) {
  const auto is_same = [&](const Event& other) {
    return other.device == event.device && other.message == event.message;
  };
  if (std::ranges::none_of(report_.events, is_same)) note(event);
}

void RunRecorder::begin_attempt(const Topology& topology, Transport transport) {
  worker_names_ = topology.names();
  worker_keys_.clear();
  for (const RankInfo& info : topology.ranks) worker_keys_.push_back(info.key);
  report_.transport = topology.ranks.size() > 1 ? transport_name(transport) : "none";
  if (topology.spans_hosts() && transport == Transport::shared_memory)
    report_.transport = "shm+gloo";
  for (const Event& event : topology.events) note_once(event);
}

void RunRecorder::take(const LinksPassed& passed, Seconds length) {
  report_.link_bytes_per_second = passed.all_reduce_bytes_per_second;
  report_.link_test_seconds = length.count();
}

int RunRecorder::id_of(int worker) const {
  return static_cast<int>(std::ranges::find(keys_, worker_keys_.at(worker)) - keys_.begin());
}

void RunRecorder::take(PlanReport planned) {
  planned_ = std::move(planned);
  if (task_ == Task::plan) return;
  for (DeviceRecord record : planned_->devices) {
    const std::string& key = worker_keys_.at(record.id);
    record.id = id_of(record.id);
    if (record.id == std::ssize(keys_)) keys_.push_back(key);
    report_.devices.resize(keys_.size());
    report_.devices[record.id] = record;
  }
  report_.links = planned_->links;
  for (LinkRecord& link : report_.links)
    std::tie(link.from, link.to) = std::pair(id_of(link.from), id_of(link.to));
  report_.layout = planned_->layout;
  report_.batch_size = planned_->committed.stored.plan.batch_size;
  report_.micro_batch_size = planned_->committed.stored.plan.micro_batch_size;
  report_.predicted_samples_per_second = planned_->predicted_samples_per_second;
  report_.profile_seconds += planned_->profile_seconds;
  for (const std::string& line : planned_->summary) console_.say(line);
  for (const Event& event : planned_->events) note_once(event);
}

void RunRecorder::take(const ProgressUpdate& progress_update) {
  report_.steps = progress_update.steps;
  report_.samples_per_second = progress_update.samples_per_second;
  console_.show(progress_update.progress);
}

void RunRecorder::take(const EpochEnded& ended) {
  add_epoch(report_.history, report_.epoch_seconds, ended, has_callbacks_);
  if (task_ != Task::train) return;
  console_.say(fmt::format("{}  {}  {}", ended.title, format_seconds(ended.seconds),
                           format_scores(ended.record.scores)));
}

void RunRecorder::take(int worker, DeviceUsage usage) {
  watch_for_idling(worker, usage);
  current_[worker] = std::move(usage);
}

void RunRecorder::take(int worker, Traced traced) {
  // A worker's timeline can overtake the leader's report of the plan.
  timelines_[worker_keys_.at(worker)] = std::move(traced.spans);
}

void RunRecorder::watch_for_idling(int worker, const DeviceUsage& usage) {
  constexpr double kWindowSeconds = 15;
  DeviceUsage& last = last_watched_[worker];
  const double computing = usage.compute_seconds - last.compute_seconds;
  const double waiting = usage.wait_seconds - last.wait_seconds;
  const double starving = usage.input_seconds - last.input_seconds;
  if (computing + waiting + starving < kWindowSeconds) return;
  last = usage;
  if (9 * computing >= waiting + starving) return;
  note_once({"idle", worker_names_.at(worker), report_.steps,
             fmt::format("it is idle nine tenths of the time or more, waiting for {}",
                         starving > waiting ? "input" : "the other devices")});
}

RunRecorder::Usages RunRecorder::with_earlier(const std::map<int, DeviceUsage>& by_worker) const {
  Usages all = earlier_;
  for (const auto& [worker, usage] : by_worker) {
    DeviceUsage& sum = all[worker_keys_.at(worker)];
    const DeviceUsage earlier = std::exchange(sum, usage);
    sum.samples += earlier.samples;
    sum.compute_seconds += earlier.compute_seconds;
    sum.wait_seconds += earlier.wait_seconds;
    sum.input_seconds += earlier.input_seconds;
  }
  return all;
}

Manifest RunRecorder::mark(const Position& position, const std::vector<DeviceUsage>& usage) {
  for (int worker = 0; worker < std::ssize(usage); ++worker) {
    DeviceUsage& known = current_[worker];
    known.samples = usage[worker].samples;
    known.compute_seconds = usage[worker].compute_seconds;
    known.wait_seconds = usage[worker].wait_seconds;
    known.input_seconds = usage[worker].input_seconds;
  }
  report_.steps = position.steps;
  keep_usage_at(position.steps);
  Manifest manifest{.position = position};
  manifest.micro_batch_size =
      planned_.value().committed.has_local_statistics ? report_.micro_batch_size : 0;
  manifest.history = report_.history;
  manifest.epoch_seconds = report_.epoch_seconds;
  return manifest;
}

void RunRecorder::keep_usage_at(int64_t steps) {
  marks_[steps] = with_earlier(current_);
  // Some marks may never become checkpoints, so keep a good many more than those.
  if (marks_.size() > 8 * CheckpointFolder::kKept) marks_.erase(marks_.begin());
}

void RunRecorder::rewind(const Checkpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest;
  if (checkpoint.samples.size() == worker_keys_.size() && !marks_.contains(checkpoint.steps())) {
    for (int worker = 0; worker < std::ssize(worker_keys_); ++worker)
      current_[worker].samples = checkpoint.samples[worker];
    keep_usage_at(checkpoint.steps());
  }
  report_.steps = manifest.position.steps;
  report_.history = manifest.history;
  report_.epoch_seconds = manifest.epoch_seconds;
  earlier_ = marks_[report_.steps];
  marks_.erase(marks_.upper_bound(report_.steps), marks_.end());
  current_.clear();
  last_watched_.clear();
  timelines_.clear();
}

RunReport RunRecorder::report(const std::string& status) const {
  RunReport report = report_;
  report.status = status;
  Usages usages = with_earlier(current_);
  for (size_t id = 0; id < keys_.size(); ++id) {
    report.devices[id].usage = usages[keys_[id]];
    if (const auto found = timelines_.find(keys_[id]); found != timelines_.end())
      report.devices[id].timeline = found->second;
  }
  if (task_ == Task::train) report.verdict = judge_run(report);
  return report;
}

}  // namespace abreast::engine
