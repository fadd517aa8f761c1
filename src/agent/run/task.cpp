#include "agent/run/task.h"

#include "base/text.h"

namespace abreast::engine {
namespace {

// torchrun's own store takes the only port that it names, so the chief publishes its port in that
// store.
int through_store(const NodeContext& node, const std::string& port, EventLoop& event_loop) try {
  const Cluster& cluster = node.cluster;
  Job job{.task = Task::use_torchrun_store};
  job.store_request = {cluster.coordinator.front(), cluster.store_key, port};
  // The worker has to load LibTorch first.
  const Seconds deadline = node.deadlines.first_arrival() + Seconds(30);
  const WorkerMessage answer =
      run_helper_job(node.worker_spec.worker_command, job, deadline, event_loop);
  return parse_number<int>(std::get<Entry>(answer).value).value();
} catch (const Error& error) {
  throw Error(Failure::device, "meeting the chief in torchrun's store at {} failed: {}",
              node.cluster.coordinator.front().text(), error.what())
      .with_hint("see the log of rank 0, or add --coordinator HOST:PORT");
}

void be_chief(const PreparedJob& prepared, EventLoop& event_loop, Console& console,
              const ChiefWork& work) {
  const Cluster& cluster = prepared.node.cluster;
  RunRecorder recorder(prepared.job(), console);
  if (!cluster.warning.empty()) recorder.note({.kind = "warning", .message = cluster.warning});
  WorkerGroup group(prepared.node, event_loop, console);
  try {
    if (!cluster.store_key.empty()) {
      through_store(prepared.node, std::to_string(group.port()), event_loop);
    }
    work(prepared, group, recorder);
  } catch (const Interrupted& interrupted) {
    group.dismiss({.signal = interrupted.signal()});
    throw;
  } catch (const Error& error) {
    group.dismiss({error.failure(), 0, error.what(), error.hint()});
    throw;
  } catch (const std::exception& error) {
    group.dismiss({Failure::internal, 0, error.what(), ""});
    throw;
  }
  group.dismiss({});
}

}  // namespace

void run_task(Task task, const Options& options, const Environment& environment,
              const ChiefWork& work) {
  check_options(task, options);
  // A profile stands for the hardware, so then there is nobody to meet.
  const Cluster cluster = options.job.devices.profile
                              ? Cluster()
                              : read_cluster(options.cluster, environment.variables);
  if (!cluster.bystander.empty()) {
    environment.console.say(fmt::format("note: {}, and ends now", cluster.bystander));
    return;
  }
  PreparedJob prepared = prepare(task, options, cluster, environment);
  EventLoop event_loop;
  if (cluster.rank == 0) {
    be_chief(prepared, event_loop, environment.console, work);
    return;
  }
  if (!cluster.store_key.empty()) {
    prepared.node.cluster.coordinator.front().port = through_store(prepared.node, "", event_loop);
  }
  follow(prepared.node, event_loop, environment.console);
}

}  // namespace abreast::engine
