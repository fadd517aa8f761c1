#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "agent/supervisor/checkpoint.h"
#include "base/clock.h"
#include "core/job/messages.h"
#include "core/report/console.h"

namespace abreast::engine {

// Shows what happens in a job, and keeps its report up to date over all attempts, so that the
// report holds after a failure too.
class RunRecorder {
 public:
  RunRecorder(const Job& job, Console& console);

  void note(Event event);
  // Notes an event that every attempt would otherwise repeat.
  void note_once(const Event& event);

  void begin_attempt(const Topology& topology, Transport transport);
  void take(const LinksPassed& passed, Seconds length);
  void take(PlanReport planned);
  void take(const ProgressUpdate& progress_update);
  void take(const EpochEnded& ended);
  void take(Division division) { report_.division = std::move(division); }
  void take(int worker, DeviceUsage usage);
  void take(int worker, Traced traced);

  // Notes what the workers had done by a checkpoint, and returns the manifest's part of the report.
  Manifest mark(const Position& position, const std::vector<DeviceUsage>& usage);
  // Forgets the work that came after a checkpoint; all of it, for one with no step.
  void rewind(const Checkpoint& checkpoint);

  RunReport report(const std::string& status) const;
  int64_t steps() const { return report_.steps; }
  // It is empty until the workers have checked everything and planned.
  const std::optional<PlanReport>& planned() const { return planned_; }

 private:
  using Usages = std::map<std::string, DeviceUsage>;  // by a device's key

  Usages with_earlier(const std::map<int, DeviceUsage>& by_worker) const;

  void keep_usage_at(int64_t steps);
  int id_of(int worker) const;
  void watch_for_idling(int worker, const DeviceUsage& usage);

  Task task_;
  bool has_callbacks_;
  Console& console_;
  RunReport report_;
  std::optional<PlanReport> planned_;
  std::vector<std::string> keys_;         // of the report's devices
  std::vector<std::string> worker_keys_;  // of this attempt's
  std::vector<std::string> worker_names_;
  std::map<int, DeviceUsage> last_watched_;
  std::map<std::string, std::vector<Span>> timelines_;  // by key
  Usages earlier_;  // up to the checkpoint that this attempt began from
  std::map<int, DeviceUsage> current_;
  std::map<int64_t, Usages> marks_;
};

}  // namespace abreast::engine
