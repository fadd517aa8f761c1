#include "core/plan/prediction.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace abreast::engine {
namespace {

// Replicas never finish quite together, and each step waits for the last.
constexpr double kStraggling = 1.03;
// Replicas also synchronise less promptly in a step than when a link is measured.
constexpr double kMeetingSeconds = 5e-6;

struct StageTimes {
  double compute = 0;   // of one micro-batch, on the slowest replica
  double backward = 0;  // the part of that which goes backward
  double statistics = 0;
  double transfer = 0;  // one way, from the stage before
  double reduce = 0;    // what is left of it when the last backward pass ends
  double update = 0;
};

// The slowest of the transfers between replicas that have the same samples.
double transfer_seconds(const CostModel& model, const Stage& from, const Stage& to) {
  const double bytes = model.crossing_bytes(to.nodes.begin);
  double slowest = 0;
  auto sender = from.replicas.begin();
  int64_t unsent = sender->share;
  for (const Replica& receiver : to.replicas) {
    double receiving = 0;
    for (int64_t wanted = receiver.share; wanted > 0;) {
      while (unsent == 0) unsent = (++sender)->share;
      const int64_t rows = std::min(wanted, unsent);
      receiving += model.network().transfer_seconds(sender->device, receiver.device,
                                                    bytes * static_cast<double>(rows));
      wanted -= rows;
      unsent -= rows;
    }
    slowest = std::max(slowest, receiving);
  }
  return slowest;
}

class Predictor {
 public:
  Predictor(const CostModel& model, const Plan& plan)
      : model_(model),
        plan_(plan),
        windows_(plan.windows()),
        devices_(model.profile().devices.size()) {
    for (size_t index = 0; index < plan.stages.size(); ++index) add_stage(index);
  }

  Prediction result() const {
    Prediction prediction{.step_seconds = step_seconds(1)};
    prediction.link_seconds = prediction.step_seconds - step_seconds(0);
    prediction.memory_bytes.reserve(devices_.size());
    for (int device = 0; device < std::ssize(devices_); ++device) {
      const Usage& usage = devices_[device];
      prediction.memory_bytes.push_back(usage.memory.total());
      if (!usage.is_used) continue;
      prediction.overflow_bytes += std::max(0.0, usage.memory.total() - model_.budget(device));
    }
    return prediction;
  }

 private:
  struct Usage {
    bool is_used = false;
    Footprint memory;
    double compute = 0;
    double update = 0;
  };

  void add_stage(size_t index) {
    const Stage& stage = plan_.stages[index];
    const int64_t copies = std::ssize(stage.replicas);
    const Load load{.nodes = stage.nodes,
                    .window = windows_[index],
                    .shards = plan_.shard_optimizer ? copies : 1,
                    .recompute = stage.recompute,
                    .is_alone = is_one_group_};
    const double trainable_bytes = model_.weights(stage.nodes).trainable_bytes;
    // A stage further back may send while it has room in its own window, which is wider.
    size_t source = index;
    while (plan_.stages[source].nodes.begin > model_.earliest_source(stage.nodes.begin)) --source;
    const auto early_arrivals =
        static_cast<double>(std::max<int64_t>(0, windows_[source] - load.window - 1));

    const double deferred =
        plan_.defers_weight_gradients
            ? model_.deferred_bytes(stage.nodes) *
                  static_cast<double>(std::min(plan_.micro_batches(), plan_.delays()[index] + 1))
            : 0;

    StageTimes& times = stages_.emplace_back();
    for (const auto& [device, share, most] : stage.replicas) {
      const ProfiledDevice& which = model_.profile().devices[device];
      const DeviceKind& kind = model_.profile().kinds[which.kind];
      const CostTable::Cost cost = model_.cost(device, stage.nodes, share);
      const double compute = (copies > 1 ? kStraggling : 1) *
                             ((stage.recompute || is_layerwise_ ? 2 : 1) * cost.forward_seconds +
                              cost.backward_seconds);
      const Footprint memory = model_.footprint(device, load, share);
      Usage& usage = devices_[device];
      if (!std::exchange(usage.is_used, true)) usage.update = kind.step_seconds / which.speed;
      usage.compute += compute;
      usage.update += trainable_bytes / sizeof(float) / static_cast<double>(load.shards) *
                      kind.update_seconds_per_weight / which.speed;
      usage.memory.state += memory.state;
      usage.memory.held +=
          memory.held + static_cast<double>(share) *
                            (deferred + early_arrivals * model_.crossing_bytes(stage.nodes.begin));
      usage.memory.working = std::max(usage.memory.working, memory.working);
      times.compute = std::max(times.compute, compute);
      times.backward = std::max(times.backward, cost.backward_seconds);
      times.update = std::max(times.update, usage.update);
    }
    add_traffic(index, trainable_bytes, times);
  }

  void add_traffic(size_t index, double trainable_bytes, StageTimes& times) const {
    const Stage& stage = plan_.stages[index];
    const Network& network = model_.network();
    Group devices(stage.replicas.size());
    std::ranges::transform(stage.replicas, devices.begin(), &Replica::device);
    const Link ring = network.ring(devices);
    const double empty = network.all_reduce_seconds(ring, std::ssize(devices), 0);
    const double latency = empty + (devices.size() > 1 ? kMeetingSeconds : 0);
    if (plan_.batch_norm == BatchNorm::global) {
      times.statistics = 2 * latency * static_cast<double>(model_.statistics_count(stage.nodes));
    }
    const Traffic own_code = model_.traffic(stage.nodes);
    const double gathered = own_code.sample_bytes * static_cast<double>(plan_.micro_batch_size);
    times.statistics += latency * static_cast<double>(own_code.collectives) +
                        network.all_reduce_seconds(ring, std::ssize(devices), gathered) - empty;
    const double buckets = std::ceil(trainable_bytes / static_cast<double>(plan_.bucket_bytes));
    // With shards, half the traffic gathers the new weights, and cannot begin before the update.
    const double traffic =
        network.all_reduce_seconds(ring, std::ssize(devices), trainable_bytes) - empty;
    const double gathering = plan_.shard_optimizer ? traffic / 2 + buckets * latency : 0;
    const bool is_halved = plan_.shard_optimizer || model_.graph().has_half_gradients;
    const double reducing = (is_halved ? traffic / 2 : traffic) + buckets * latency;
    const double hidden =
        plan_.overlap && buckets > 1 ? std::min(reducing, times.backward) * (1 - 1 / buckets) : 0;
    times.reduce = reducing - hidden + gathering + latency;  // the last is for the loss's sum
    if (index == 0) return;
    const Stage& before = plan_.stages[index - 1];
    times.transfer = transfer_seconds(model_, before, stage);
    times.reduce += network.transfer_seconds(before.replicas[0].device, devices[0],
                                             2 * model_.tied_bytes(stage.nodes.begin));
  }

  // One micro-batch goes all the way, and the rest follow it at the pace of whatever is slowest: a
  // device, a link, or the round trip that refills a stage's window. `links` scales their costs.
  double step_seconds(double links) const {
    const double ways = model_.request().training ? 2 : 1;
    double round_trip = 0;
    double pace = 0;
    double ending = 0;
    for (size_t index = stages_.size(); index-- > 0;) {
      const StageTimes& times = stages_[index];
      const double own = times.compute + links * times.statistics;
      round_trip += own;
      pace = std::max({pace, own, links * times.transfer});
      if (windows_[index] < plan_.micro_batches()) {
        pace = std::max(pace, round_trip / static_cast<double>(windows_[index]));
      }
      round_trip += links * ways * times.transfer;
      // A later stage reduces and updates while this one still goes backward, unless it is on the
      // same devices, in which case `update` already holds the sum.
      const bool is_shared =
          index + 1 < stages_.size() &&
          plan_.stages[index].replicas[0].device == plan_.stages[index + 1].replicas[0].device;
      ending = is_shared ? ending + links * times.reduce
                         : std::max(ending - times.backward, links * times.reduce + times.update);
    }
    for (const Usage& usage : devices_) pace = std::max(pace, usage.compute);
    if (is_layerwise_) pace = round_trip;  // the stages take turns
    return round_trip + static_cast<double>(plan_.micro_batches() - 1) * pace + ending;
  }

  const CostModel& model_;
  const Plan& plan_;
  std::vector<int64_t> windows_;
  std::vector<Usage> devices_;
  bool is_one_group_ = std::ranges::all_of(
      plan_.stages, [&](const Stage& stage) { return stage.replicas == plan_.stages[0].replicas; });
  bool is_layerwise_ = model_.is_layerwise(plan_.micro_batch_size);
  std::vector<StageTimes> stages_;
};

}  // namespace

Prediction predict(const CostModel& model, const Plan& plan) {
  return Predictor(model, plan).result();
}

}  // namespace abreast::engine
