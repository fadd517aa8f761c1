#include "agent/supervisor/agent.h"

namespace abreast::engine {

Agent::Agent(const NodeContext& context, EventLoop& event_loop, Console& console)
    : context(context),
      event_loop(event_loop),
      console(console),
      workers(context.worker_spec, rank()) {
  if (context.cluster.capacity() > 1) listener.emplace(context.cluster, context.credentials);
}

Hello Agent::hello(bool is_established) const {
  return {rank(), host_name(), context.credentials.facts, listener->port(), is_established};
}

void Agent::hold(const CheckpointPtr& checkpoint) {
  if (checkpoint && is_newer(checkpoint->manifest, held ? held->manifest : Manifest()))
    held = checkpoint;
}

}  // namespace abreast::engine
