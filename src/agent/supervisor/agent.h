#pragma once

#include "agent/network/dialer.h"
#include "agent/network/listener.h"
#include "agent/supervisor/local_worker_group.h"
#include "core/job/deadlines.h"
#include "core/report/console.h"

namespace abreast::engine {

// All that one task brings to its job.
struct NodeContext {
  Cluster cluster;
  Credentials credentials;
  NodeResources resources;
  WorkerSpec worker_spec;
  Deadlines deadlines;
};

// What a task keeps whether it is the chief or a follower, since it may be each in turn. A job of
// one task opens no port.
struct Agent {
  Agent(const NodeContext& context, EventLoop& event_loop, Console& console);
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent() { workers.kill(event_loop, context.deadlines.death()); }

  int rank() const { return context.cluster.rank; }
  Hello hello(bool is_established = false) const;
  // Keeps the newer of this and what it has.
  void hold(const CheckpointPtr& checkpoint);
  // What it can give a chief, if anything.
  const CheckpointPtr& newest() const { return held ? held : stored; }

  const NodeContext& context;
  EventLoop& event_loop;
  Console& console;
  LocalWorkerGroup workers;
  std::optional<Listener> listener;
  View view;
  CheckpointPtr held;    // the newest state that it has of the job in progress
  CheckpointPtr stored;  // the newest in its own --out, whose file has not been checked
};

}  // namespace abreast::engine
