#include "agent/supervisor/checkpoint.h"

#include <algorithm>

namespace abreast::engine {

bool is_newer(const Manifest& first, const Manifest& second) {
  const auto order = [](const Manifest& each) {
    return std::tuple(each.position.steps > 0, each.began, each.position.steps);
  };
  return first.position.steps > 0 && order(first) > order(second);
}

void add_epoch(std::vector<EpochRecord>& history, std::vector<double>& seconds,
               const EpochEnded& ended, bool has_callbacks) {
  const auto step_of = [](const EpochRecord& row) {
    return std::pair(row.epoch, row.scores.front().first == "step" ? row.scores.front().second : 0);
  };
  if (has_callbacks && !history.empty() && step_of(history.back()) == step_of(ended.record)) {
    history.pop_back();
    seconds.pop_back();
  }
  history.push_back(ended.record);
  seconds.push_back(ended.seconds);
}

Manifest manifest_at(const StepMark& mark, Manifest start, bool has_callbacks) {
  start.position = mark.position;
  start.micro_batch_size = mark.micro_batch_size;
  start.state_checksum.clear();
  for (const EpochEnded& ended : mark.epochs)
    add_epoch(start.history, start.epoch_seconds, ended, has_callbacks);
  return start;
}

// The third copy leaves the workers room to grow.
bool has_room_for_state(const Host& host, int64_t bytes) {
  return host.available_memory() > 3 * bytes;
}

}  // namespace abreast::engine
