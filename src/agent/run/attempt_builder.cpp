#include "agent/run/attempt_builder.h"

#include <algorithm>

#include "base/text.h"
#include "core/plan/cost_model.h"

namespace abreast::engine {

void AttemptBuilder::check_first(const Topology& topology) {
  const DeviceConfig& devices = job_.devices;
  if (devices.profile) return;
  const std::vector<double>& shares = devices.shares;
  check_one_for_each("--shares", shares.size(), topology.ranks.size());
  for (size_t id = 0; id < shares.size(); ++id) shares_[topology.ranks[id].key] = shares[id];
  if (!devices.plan) return;
  const auto planned = std::ssize(read_plan(devices.plan->text, devices.plan->name).stored.devices);
  if (planned == std::ssize(topology.ranks)) return;
  throw bad_input("{} is a plan for {}, but the job has {}", devices.plan->name,
                  format_count(planned, "device"), topology.ranks.size());
}

// Adapts the job to devices other than those that the user's options were meant for.
void AttemptBuilder::adapt(const Topology& topology) {
  DeviceConfig& devices = job_.devices;
  committed_.reset();
  devices.all_cores.reset();
  for (const PlaceRule& rule : devices.placement) {
    const std::string name = parse_device(rule.device).name();
    if (std::ranges::any_of(topology.ranks,
                            [&](const RankInfo& p) { return p.device.name() == name; })) {
      continue;
    }
    throw Error(Failure::device, "{} is lost, and --place {}={} cannot be obeyed without it", name,
                rule.layers, rule.device)
        .with_hint("repeat the command with another placement, and it goes on from the checkpoint");
  }
  if (!devices.plan) return;
  recorder_.note(
      {"warning", "", recorder_.steps(),
       devices.plan->name + " is not for the devices that are left, so it is set aside"});
  devices.plan.reset();
}

Job AttemptBuilder::next(Topology topology) {
  std::erase_if(topology.ranks, [&](const RankInfo& info) { return dropped_.contains(info.key); });
  if (topology.ranks.empty()) throw Error(Failure::device, "no device is left");
  std::vector<std::string> keys(topology.ranks.size());
  std::ranges::transform(topology.ranks, keys.begin(), &RankInfo::key);
  if (keys_.empty()) check_first(topology);
  if (!keys_.empty() && keys != keys_) adapt(topology);
  keys_ = keys;

  Job job = job_;
  job.attempt.topology = std::move(topology);
  DeviceConfig& devices = job.devices;
  if (devices.profile) return job;
  job.attempt.committed = committed_;
  devices.shares.clear();
  devices.memory_limits.clear();
  for (int id = 0; id < std::ssize(keys); ++id) {
    devices.memory_limits.push_back(job.attempt.topology.ranks[id].memory_limit);
    if (memory_caps_.contains(keys[id])) job.attempt.memory_caps[id] = memory_caps_[keys[id]];
    if (devices.even_shares) devices.shares.push_back(1);
    if (!shares_.empty()) devices.shares.push_back(shares_[keys[id]]);
  }
  if (std::ranges::max(devices.memory_limits) == 0) devices.memory_limits.clear();
  if (!shares_.empty() && std::ranges::max(devices.shares) == 0) {
    throw Error(Failure::device, "--shares gives nothing to the devices that are left");
  }
  return job;
}

void AttemptBuilder::tighten(const RankInfo& info, int64_t planned_bytes) {
  committed_.reset();
  // If the plan that ran out of memory was not measured, the next attempt measures before it
  // tightens.
  memory_caps_[info.key] = planned_bytes == 0 ? INT64_MAX : planned_bytes * 7 / 8 + kTransportBytes;
}

void AttemptBuilder::pin_micro_batch(int64_t size) {
  const DeviceConfig& devices = job_.devices;
  int64_t wanted = job_.micro_batch_size();
  if (devices.plan) {
    wanted = read_plan(devices.plan->text, devices.plan->name).stored.plan.micro_batch_size;
  }
  if (wanted != 0 && wanted != size) {
    throw bad_input(
        "this run's batch normalisation has used micro-batches of {}, and {} would "
        "change them to {}",
        size, devices.plan ? devices.plan->name : "--micro-batches", wanted)
        .with_hint("leave that option out, or add --overwrite to start afresh");
  }
  job_.attempt.micro_batch_size = size;
}

}  // namespace abreast::engine
