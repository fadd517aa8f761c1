#include "agent/supervisor/local_worker.h"

namespace abreast::engine {

std::vector<WorkerMessage> LocalWorker::receive() {
  std::vector<WorkerMessage> messages;
  channel.pump();
  while (const std::optional<std::string> frame = channel.next())
    messages.push_back(decode_worker_message(*frame));
  return messages;
}

WorkerStatus LocalWorker::sample() {
  WorkerStatus status = heartbeat.read();
  const Process::Activity activity = process->activity();
  status.process = process->pid();
  status.is_stopped = activity.is_stopped;
  // A worker sends no heartbeat while it loads its libraries, so the kernel's figures stand in for
  // one.
  if (status.heartbeats == 0) {
    status.heartbeats = activity.is_stopped ? last_beats : --last_beats;
    status.progress = -activity.work;
  } else if (std::exchange(last_beats, status.heartbeats) == status.heartbeats) {
    status.is_starved = process->is_starved(heartbeat.beating_thread());
  }
  return status;
}

void LocalWorker::kill() {
  process->kill();
  state = State::killed;
}

}  // namespace abreast::engine
