#include "agent/run/task.h"

#include "agent/run/own_checkpoints.h"
#include "agent/supervisor/follower.h"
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

Quorum::Settings quorum_settings(const Job& job) {
  const DeviceConfig& devices = job.devices;
  return {job.recovery.min_hosts, job.task != Task::train || devices.plan ||
                                      !devices.placement.empty() || !devices.shares.empty()};
}

void gather(Chief& chief) {
  Agent& agent = chief.group.agent();
  const bool takes_over = agent.view.number > 0;
  std::vector<Event> events;
  try {
    events = chief.quorum.gather();
  } catch (const Error&) {
    keep_in_own_folder(chief.prepared, chief.group);
    throw;
  }
  const int64_t steps = agent.held ? agent.held->steps() : 0;
  if (takes_over) {
    chief.recorder.note(
        {"chief", "", steps,
         fmt::format("{} is now the chief, at {}", agent.context.cluster.task_name(agent.rank()),
                     agent.view.members.at(agent.rank()).text())});
  }
  for (Event& event : events) {
    event.step = steps;
    chief.recorder.note(event);
  }
}

// It throws Deposed if this task is to follow another, or to stand for the post again.
void be_chief(const PreparedJob& prepared, Agent& agent, RunRecorder& recorder,
              const ChiefWork& work) {
  WorkerGroup group(agent);
  Quorum quorum(group, quorum_settings(prepared.job()));
  Chief chief{prepared, group, quorum, recorder};
  try {
    if (!prepared.node.cluster.store_key.empty() && agent.rank() == 0 && agent.view.number == 0)
      through_store(prepared.node, std::to_string(agent.listener->port()), agent.event_loop);
    gather(chief);
    work(chief);
  } catch (const Deposed&) {
    throw;
  } catch (const Interrupted& interrupted) {
    // SIGTERM is how a host is told that it will be taken away.
    const bool can_go_on = interrupted.signal() == SIGTERM && prepared.job().task == Task::train &&
                           agent.view.number > 0 && !chief.has_result;
    if (can_go_on && group.hand_over()) {
      agent.console.say("note: the other hosts go on with the job");
    } else {
      group.dismiss({.signal = interrupted.signal()});
    }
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
  if (!cluster.store_key.empty() && cluster.rank != 0)
    prepared.node.cluster.coordinator.front().port = through_store(prepared.node, "", event_loop);
  Agent agent(prepared.node, event_loop, environment.console);
  if (!prepared.instructions.empty()) environment.console.say(prepared.instructions);
  RunRecorder recorder(prepared.job(), environment.console);
  std::optional<Welcome> chief;
  if (cluster.rank == 0 && !cluster.warning.empty())
    recorder.note({.kind = "warning", .message = cluster.warning});
  if (task == Task::train && cluster.capacity() > 1) agent.stored = newest_in_own_folder(prepared);
  if (cluster.rank != 0) chief = join_chief(agent, prepared.node.deadlines.first_arrival());
  while (true) {
    environment.on_role(!chief);
    if (!chief) {
      try {
        be_chief(prepared, agent, recorder, work);
        return;
      } catch (const Deposed& deposed) {
        chief = deposed.take_welcome();
      }
    } else if (follow(agent, *std::exchange(chief, std::nullopt))) {
      return;
    } else if (cluster.rank != 0 && (task != Task::train || agent.view.number == 0)) {
      chief = join_chief(agent, prepared.node.deadlines.return_of_host());
    }
  }
}

}  // namespace abreast::engine
