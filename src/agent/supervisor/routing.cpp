#include "agent/supervisor/routing.h"

#include <cmath>

#include "base/text.h"

namespace abreast::engine {

const Route& Routing::choose(const Topology& topology, const std::map<int, NodeResources>& nodes) {
  const RouteList fallbacks = choose_routes(route_request(topology, nodes, settings_.wanted));
  routes_ = fallbacks.routes;
  spans_hosts_ = topology.spans_hosts();
  history_.emplace(settings_.history_folder, hardware_key(topology, nodes));
  if (std::exchange(settings_.forgets, false)) history_->forget_all();
  if (topology.ranks.size() == 1) return route();
  if (!fallbacks.warning.empty()) note_({.kind = "link", .message = fallbacks.warning});

  for (; has_another(); routes_.erase(routes_.begin())) {
    if (failed_.contains(route().name)) continue;
    const std::optional<std::string> reason = history_->failure(route().name);
    if (!reason) break;
    note_({.kind = "link",
           .message = fmt::format(
               "{} is not tried, because it failed on this hardware before ({}). With {}, {}. For "
               "a lasting fix, {}; then run with --forget-links",
               route().name, *reason, routes_[1].name, routes_[1].cost, route().fix)});
  }
  is_fallback_ = route() != fallbacks.routes.front();
  return route();
}

// The last route would be tried whatever was known of it. And between hosts, shared memory's route
// is Gloo, whose failures are the network's and not the hardware's.
void Routing::remember(const std::function<void(LinkHistory&)>& change) {
  if (!has_another() || (spans_hosts_ && route().transport == Transport::shared_memory)) return;
  try {
    change(*history_);
  } catch (const Error& error) {
    note_({.kind = "warning",
           .message = fmt::format("a link that fails will not be remembered: {}; XDG_STATE_HOME "
                                  "names another place",
                                  error.what())});
  }
}

void Routing::begin_test() {
  remember([&](LinkHistory& history) { history.begin_attempt(route().name); });
}

void Routing::clear_attempt() {
  remember([](LinkHistory& history) { history.withdraw_attempt(); });
}

void Routing::pass_test(double all_reduce_bytes_per_second) {
  clear_attempt();
  if (!worked_.insert(route().name).second || !is_fallback_) return;
  note_({.kind = "advice",
         .message = fmt::format("{} passed the link test, and summed {} a second", route().name,
                                format_bytes(std::llround(all_reduce_bytes_per_second)))});
}

void Routing::mark_failed(const Fault& fault) {
  failed_.insert(route().name);
  remember([&](LinkHistory& history) { history.note_failure(route().name, fault.what()); });
  note_({.kind = "link",
         .step = fault.cause().step,
         .message = fmt::format("{} failed: {}. Using {} instead, with which {}. For a lasting "
                                "fix, {}; then run with --forget-links",
                                route().name, fault.what(), routes_[1].name, routes_[1].cost,
                                route().fix)});
}

}  // namespace abreast::engine
