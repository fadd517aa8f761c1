#include "runtime/executor/model_part.h"

#include <sys/resource.h>

#include "core/plan/describe.h"
#include "runtime/sharding/pool.h"

namespace abreast::engine {
namespace {

std::shared_ptr<sharding::Pool> make_pool(const Plan& plan, const Worker& worker) {
  const Pooling& pooling = plan.pooling;
  if (!pooling.shards()) return nullptr;
  const Group devices = plan.devices();
  const auto first_neighbour =
      std::ranges::find_if(devices, [&](int id) { return worker.are_neighbours(id, worker.id); });
  return std::make_shared<sharding::Pool>(sharding::Pool::Options{
      .device = worker.device,
      .piece_bytes = pooling.piece_bytes,
      .window_bytes = pooling.window_bytes,
      .group = &worker.connect(pooling.group_of(worker.id)),
      .replicas =
          pooling.groups.size() > 1 ? &worker.connect(pooling.replicas_of(worker.id)) : nullptr,
      .everyone = &worker.connect(devices),
      .first_neighbour = static_cast<int>(first_neighbour - devices.begin())});
}

}  // namespace

ModelPart::ModelPart(const Graph& graph, Plan plan, Worker& worker, bool training)
    : graph_(graph),
      plan_(std::move(plan)),
      worker_(worker),
      comm_plan_(make_comm_plan(graph, plan_)),
      store_(graph, comm_plan_,
             {worker.id, worker.device, training, plan_.shard_optimizer, plan_.pooling,
              make_pool(plan_, worker)}),
      executor_(graph, plan_, comm_plan_, store_, worker.connect, worker.heartbeat),
      peers_(worker.connect(plan_.devices())),
      samples_(worker.count) {
  executor_.allow_capture([&worker](const std::string& message) {
    worker.announce(Event{.kind = "warning", .step = worker.step, .message = message});
  });
}

StateGatherer ModelPart::gatherer() const {
  return {graph_, store_, peers_, plan_.devices(), worker_.heartbeat};
}

void ModelPart::agree_on_weights() const {
  for (const std::vector<Bucket>* buckets :
       {&comm_plan_.buckets, &comm_plan_.statistics, &comm_plan_.frozen}) {
    for (const auto& [parameters, devices] : *buckets) {
      if (!std::ranges::binary_search(devices, worker_.id)) continue;
      for (const ParameterId id : parameters) {
        const Group holders =
            store_.is_pooled(id) ? plan_.pooling.replicas_of(worker_.id) : devices;
        if (holders.size() == 1) continue;
        const at::Tensor own = store_.own_run(id).tensor;
        const at::Tensor sent = own.to(worker_.device);
        worker_.connect(holders).broadcast(sent.view(at::kByte), 0).wait();
        own.copy_(sent);
      }
    }
  }
}

void ModelPart::count_samples(int64_t size) {
  if (const WorkStealing* stealing = executor_.stealing()) {
    const Group devices = plan_.devices();
    for (int i = 0; i < std::ssize(devices); ++i)
      samples_[devices[i]] += stealing->rows_of(i).size();
    return;
  }
  const Range rest{.begin = 0, .end = size % plan_.micro_batch_size};
  std::vector<bool> is_counted(samples_.size());  // a device may hold several stages
  for (const Stage& stage : plan_.stages) {
    const std::vector<Range> rests =
        rest.empty() ? std::vector<Range>(stage.replicas.size()) : share_positions(stage, rest);
    for (size_t i = 0; i < rests.size(); ++i) {
      const Replica& replica = stage.replicas[i];
      if (is_counted[replica.device]) continue;
      is_counted[replica.device] = true;
      samples_[replica.device] += size / plan_.micro_batch_size * replica.share + rests[i].size();
    }
  }
}

DeviceUsage ModelPart::usage() const {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const int64_t buffers = worker_.device.is_cpu() ? worker_.buffer_bytes() : 0;
  return {.samples = samples_[worker_.id],
          .layers = layers_on(graph_, plan_, worker_.id),
          .weight_bytes = store_.weight_bytes(),
          .peak_memory_bytes = worker_.memory.peak_bytes() - worker_.idle_bytes + buffers,
          .peak_resident_bytes = usage.ru_maxrss * 1024,
          .compute_seconds = worker_.clock.seconds(Activity::compute),
          .wait_seconds = worker_.clock.seconds(Activity::wait),
          .input_seconds = worker_.clock.seconds(Activity::input)};
}

}  // namespace abreast::engine
