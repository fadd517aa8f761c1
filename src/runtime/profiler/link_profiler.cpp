#include "runtime/profiler/link_profiler.h"

#include <ATen/ops/zeros.h>

#include "core/plan/network.h"
#include "runtime/comm/pairing.h"
#include "runtime/device/stopwatch.h"

namespace abreast::engine {
namespace {

// Links that are within this of the usual one are taken to be the same.
constexpr double kAlikeLinks = 1.3;

// The time of an operation on one number, and on `large`.
std::pair<double, double> time_small_and_large(const at::Tensor& large,
                                               const std::function<void(int64_t)>& operation) {
  const auto typical = [&](int64_t count, int runs) {
    std::vector<double> times;
    for (int run = 0; run < runs; ++run) {
      const double start = wall_seconds(large.device());
      operation(count);
      times.push_back(wall_seconds(large.device()) - start);
    }
    return median(times);
  };
  const double small = typical(1, 15);
  return {small, std::max(typical(large.numel(), 5) - small, small / 10)};
}

using Links = std::map<std::pair<int, int>, Link>;

// Sets the usual link within a host, or between hosts, and lists the pairs that differ from it.
void summarise(Links links, bool within_host, Profile& profile) {
  std::erase_if(links, [&](const auto& entry) {
    const auto& [a, b] = entry.first;
    return (profile.devices[a].host == profile.devices[b].host) != within_host;
  });
  if (links.empty()) return;
  std::vector<double> latencies;
  std::vector<double> rates;
  for (const auto& [pair, link] : links) {
    latencies.push_back(link.latency_seconds);
    rates.push_back(link.bytes_per_second);
  }
  const Link usual{median(latencies), median(rates)};
  (within_host ? profile.within_host : profile.between_hosts) = usual;
  for (const auto& [pair, link] : links) {
    const double ratio = link.bytes_per_second / usual.bytes_per_second;
    if (ratio > kAlikeLinks || ratio < 1 / kAlikeLinks) profile.pairs[pair] = link;
  }
}

}  // namespace

void profile_links(const Worker& worker, int64_t message_bytes, Profile& profile) {
  profile.within_host = {.bytes_per_second = 1};  // one device has none, and uses none
  if (worker.count == 1) return;
  Communicator& everyone = worker.connect(worker.everyone());
  const at::Tensor out =
      at::zeros({std::max<int64_t>(2, message_bytes / 4)}, at::TensorOptions(worker.device));
  const at::Tensor in = out.clone();
  const auto bytes = static_cast<double>(out.nbytes());

  // The pairs of a round go at once, as they would in a collective.
  Links links;
  for (const int round : pairing_rounds(worker.count, /*most=*/8)) {
    const int peer = worker.id ^ round;
    const auto swap = [&](int64_t count) {
      everyone.exchange({{peer, out.narrow(0, 0, count)}}, {{peer, in.narrow(0, 0, count)}}).wait();
    };
    const auto [latency, rest] =
        peer < worker.count ? time_small_and_large(out, swap) : std::pair(0.0, 1.0);
    const auto rows = worker.gather(worker.everyone(), {latency, bytes / rest});
    for (int id = 0; id < worker.count; ++id) {
      if ((id ^ round) < id) links[{id ^ round, id}] = {rows[id][0], rows[id][1]};
    }
  }
  summarise(links, /*within_host=*/false, profile);
  if (has_several_hosts(profile))
    profile.within_host = profile.between_hosts;  // if no host has two
  summarise(links, /*within_host=*/true, profile);

  const auto [latency, rest] = time_small_and_large(
      out, [&](int64_t count) { everyone.all_reduce(out.narrow(0, 0, count)).wait(); });
  const std::vector<double> measured = worker.gather(worker.everyone(), {latency, rest}).front();
  const Network network(profile);
  const Link ring = network.ring(worker.everyone());
  const double modelled_latency = network.all_reduce_seconds(ring, worker.count, 0);
  profile.collective_latency_factor = measured[0] / modelled_latency;
  profile.collective_time_factor =
      measured[1] / (network.all_reduce_seconds(ring, worker.count, bytes) - modelled_latency);
}

}  // namespace abreast::engine
