#include "train/checkpoint/user_optimizer_state.h"

#include <ATen/ops/from_blob.h>

namespace abreast::engine {
namespace {

constexpr ParameterId kNone = UserOptimizer::kNoParameter;

std::string name_of(const Graph& graph, ParameterId id) {
  return id == kNone ? UserOptimizerState::kRest : "own/state/" + graph.parameters[id].name;
}

}  // namespace

int UserOptimizerState::holder(ParameterId id) const {
  return id == kNone ? model_.worker().leader : model_.store().run(id).device;
}

// The bytes are made twice, because keeping them all would double the state's memory.
UserOptimizerState::UserOptimizerState(const ModelPart& model, const UserOptimizer* optimizer)
    : model_(model), optimizer_(optimizer) {
  if (optimizer == nullptr) return;
  const Worker& worker = model.worker();
  const auto count = static_cast<ParameterId>(model.graph().parameters.size());
  std::vector<double> sizes;
  for (ParameterId id = kNone; id < count; ++id, worker.heartbeat.tick()) {
    sizes.push_back(holder(id) == worker.id ? static_cast<double>(optimizer->save(id).size()) : 0);
  }
  const auto rows = worker.gather(worker.active, sizes);
  for (ParameterId id = kNone; id < count; ++id) {
    const int64_t size = std::llround(rows[rank_in(worker.active, holder(id))][id - kNone]);
    if (size == 0) continue;
    owners_.push_back(id);
    tensors_.push_back({name_of(model.graph(), id), {size}, /*is_bytes=*/true});
  }
}

void UserOptimizerState::gather(const Write& write) const {
  constexpr int64_t kChunkBytes = 1 << 18;
  const Worker& worker = model_.worker();
  for (size_t i = 0; i < owners_.size(); ++i, worker.heartbeat.tick()) {
    const int from = holder(owners_[i]);
    if (worker.id != from && worker.id != worker.leader) continue;
    const int64_t size = tensors_[i].shape.front();
    std::string bytes = worker.id == from ? optimizer_->save(owners_[i]) : std::string(size, '\0');
    if (std::ssize(bytes) != size)
      throw Error(Failure::user, "{} changed while it was being saved", tensors_[i].name);
    for (int64_t done = 0; from != worker.leader && done < size; done += kChunkBytes) {
      const at::Tensor host =
          at::from_blob(&bytes[done], {std::min(kChunkBytes, size - done)}, at::kByte);
      const at::Tensor chunk = host.to(worker.device);
      if (worker.id == from) {
        model_.peers().exchange({{0, chunk}}, {}).wait();
      } else {
        model_.peers().exchange({}, {{rank_in(worker.active, from), chunk}}).wait();
        host.copy_(chunk);
      }
    }
    if (worker.id == worker.leader) write(tensors_[i], 0, bytes);
  }
}

void UserOptimizerState::load(const TensorFile& file, const ModelPart& model,
                              const UserOptimizer& optimizer) {
  for (ParameterId id = kNone; id < std::ssize(model.graph().parameters); ++id) {
    if (id != kNone && !model.store().value(id).defined()) continue;
    model.worker().heartbeat.tick();
    if (const std::string bytes = file.read_bytes(name_of(model.graph(), id)); !bytes.empty())
      optimizer.load(id, bytes);
  }
}

}  // namespace abreast::engine
