#include "train/trainer/replica_planning.h"

#include <ATen/ops/zeros.h>

#include "base/text.h"
#include "core/hardware/host.h"
#include "core/plan/cost_model.h"
#include "runtime/device/stopwatch.h"
#include "runtime/sharding/pool.h"

namespace abreast::engine {
namespace {

class ReplicaPlanner {
 public:
  ReplicaPlanner(const Job& job, const ModelSpec& model, const PlanRequest& request,
                 const Hardware& hardware, Worker& worker)
      : job_(job),
        model_(model),
        request_(request),
        hardware_(hardware),
        worker_(worker),
        result_{model.architecture.graph, replicas(), std::vector<int64_t>(worker.count)} {}

  ReplicaPlan run() && {
    if (has_plenty()) {
      for (Parameter& parameter : result_.graph.parameters) {
        if (parameter.may_thaw) parameter.role = Parameter::Role::trainable;
      }
      return std::move(result_);
    }
    MemoryRequest memory = memory_request();
    fit(memory);  // which refuses at once if the weights and their state alone are too much
    const bool is_known = measure(memory);
    const std::map<int, int64_t>& caps = job_.attempt.memory_caps;
    // A plan that has run out has met memory that no trial showed, so the next does all that it
    // can. So does one that must shard without knowing how much.
    const bool has_failed = std::ranges::any_of(
        caps, [&](const auto& cap) { return !is_known || cap.second < INT64_MAX; });
    memory.recomputes_all = has_failed;
    memory.shards_all = has_failed || (!is_known && fit(memory).pooling.shards());
    MemoryRequest capped = memory;
    for (const auto& [id, bytes] : caps)
      capped.devices[id].bytes = std::min(capped.devices[id].bytes, bytes);
    const std::optional<MemoryPlan> tighter = plan_memory(result_.graph, capped);
    const MemoryPlan chosen = tighter ? *tighter : fit(memory);

    result_.plan.pooling = chosen.pooling;
    result_.is_last_resort = has_failed && (!tighter || !job_.attempt.topology.has_gpus());
    if (is_known || has_failed) result_.planned_bytes = chosen.peak_bytes;
    if (is_known) bound_shares(memory, chosen);
    if (chosen.host_traffic_bytes > 0) describe_host_traffic(chosen.host_traffic_bytes);
    return std::move(result_);
  }

 private:
  Plan replicas() const {
    // Once memory has run out, the shares stay as they begin.
    const bool is_free = request_.shares.empty() && job_.attempt.memory_caps.empty() &&
                         request_.batch_size >= worker_.count && worker_.count > 1;
    const std::vector<double> weights =
        request_.shares.empty() ? std::vector<double>(worker_.count, 1) : request_.shares;
    Stage stage{.nodes = {0, std::ssize(model_.architecture.graph.nodes)}};
    for (const int64_t share : apportion(request_.batch_size, weights)) {
      stage.replicas.push_back(
          {static_cast<int>(stage.replicas.size()), share, is_free ? request_.batch_size : 0});
    }
    return {.batch_size = request_.batch_size,
            .micro_batch_size = request_.batch_size,
            .stages = {stage},
            .batch_norm = request_.batch_norm,
            .overlap = request_.overlap};
  }

  bool has_plenty() const {
    int64_t state = 0;
    for (const Parameter& parameter : result_.graph.parameters) {
      const bool learns = parameter.role == Parameter::Role::trainable || parameter.may_thaw;
      state += parameter.bytes() * (learns && request_.training ? 2 + request_.optimizer_slots : 1);
    }
    return job_.devices.memory_limits.empty() && job_.attempt.memory_caps.empty() &&
           2 * state < std::ranges::min(hardware_.memory_bytes);
  }

  MemoryRequest memory_request() const {
    const UserOptimizer* user = request_.training ? model_.optimizer->user.get() : nullptr;
    MemoryRequest memory{.training = request_.training,
                         .state_copies = request_.optimizer_slots,
                         .scratch_copies = user != nullptr ? user->scratch_copies : 0,
                         .has_user_optimizer = user != nullptr};
    const auto on_hosts = worker_.gather(worker_.everyone(),
                                         {static_cast<double>(Host::current().available_memory())});
    for (int id = 0; id < worker_.count; ++id) {
      MemoryRequest::Device& device = memory.devices.emplace_back(
          hardware_.hosts[id], tensor_budget(hardware_.memory_bytes[id]) - kTransportBytes);
      if (hardware_.devices[id].is_gpu()) {
        device.host_bytes = tensor_budget(std::llround(on_hosts[id][0])) /
                            std::ranges::count(hardware_.hosts, device.host);
      }
    }
    return memory;
  }

  MemoryPlan fit(const MemoryRequest& memory) const {
    std::optional<MemoryPlan> plan = plan_memory(result_.graph, memory);
    if (!plan) throw memory_shortfall(result_.graph, memory);
    return std::move(*plan);
  }

  // Returns whether every worker has found its activations.
  bool measure(MemoryRequest& memory) const {
    worker_.heartbeat.enter(Phase::setting_up, "trying the model");
    const int64_t share = result_.plan.stages.front().replicas[worker_.id].share;
    const auto made_up = std::make_shared<sharding::Pool>(
        sharding::Pool::Options{worker_.device, memory.piece_bytes(), memory.window_bytes()});
    Activations own;
    try {
      own = model_.hooks.measure_activations(share, made_up);
    } catch (const Error& error) {
      if (error.failure() != Failure::memory) throw;
      throw Error(Failure::memory,
                  "the activations of {} do not fit in {} on {}, even with no weights there and "
                  "every repeated block recomputed",
                  format_count(share, "sample"), format_bytes(memory.devices[worker_.id].bytes),
                  job_.attempt.topology.names()[worker_.id])
          .with_hint("use a smaller batch, add a device, or raise --memory-limit");
    }
    worker_.memory.release_cache();
    worker_.memory.reset_peak();
    std::vector<double> numbers(own.block_bytes.begin(), own.block_bytes.end());
    numbers.push_back(static_cast<double>(own.peak_bytes));
    const auto rows = worker_.gather(worker_.everyone(), numbers);
    const std::multiset<int64_t>& gradients = made_up->gradients_in_pieces;
    const bool is_tied = std::ranges::adjacent_find(gradients) != gradients.end();
    memory.has_tied_pieces =
        std::ranges::max(worker_.gather(worker_.everyone(), {is_tied ? 1.0 : 0.0})).front() > 0;
    for (int id = 0; id < worker_.count; ++id) {
      memory.devices[id].activations = {std::llround(std::max(0.0, rows[id].back())),
                                        {rows[id].begin(), rows[id].end() - 1}};
    }
    return std::ranges::all_of(rows, [](const auto& row) { return row.back() >= 0; });
  }

  // A share may follow its device's speed for as long as its activations fit.
  void bound_shares(const MemoryRequest& memory, const MemoryPlan& chosen) {
    for (auto& [device, share, most] : result_.plan.stages.front().replicas) {
      const int64_t spare = memory.devices[device].bytes - chosen.peak_bytes[device];
      const int64_t each =
          divide_up(chosen.activation_bytes[device] + 1, std::max<int64_t>(1, share));
      if (most > 0) most = std::min(most, share + std::max<int64_t>(0, spare) / each);
    }
  }

  void describe_host_traffic(int64_t bytes) {
    constexpr int64_t kTimedBytes = 1 << 20;
    const at::Tensor timed =
        at::zeros({kTimedBytes}, at::TensorOptions(at::kByte).device(worker_.device));
    const at::Tensor host = timed.cpu();
    const double start = wall_seconds(worker_.device);
    timed.copy_(host.copy_(timed));
    const double each = (wall_seconds(worker_.device) - start) / (2 * kTimedBytes);
    const double slowest = std::ranges::max(worker_.gather(worker_.everyone(), {each})).front();
    result_.cost_of_host =
        fmt::format("each step copies up to {} between a GPU and host memory, which takes about {}",
                    format_bytes(bytes), format_seconds(slowest * static_cast<double>(bytes)));
  }

  const Job& job_;
  const ModelSpec& model_;
  const PlanRequest& request_;
  const Hardware& hardware_;
  Worker& worker_;
  ReplicaPlan result_;
};

}  // namespace

ReplicaPlan plan_replicas(const Job& job, const ModelSpec& model, const PlanRequest& request,
                          const Hardware& hardware, Worker& worker) {
  return ReplicaPlanner(job, model, request, hardware, worker).run();
}

}  // namespace abreast::engine
