#include "train/checkpoint/user_optimizer_state.h"

namespace abreast::engine {
namespace {

constexpr ParameterId kNone = UserOptimizer::kNoParameter;

std::string name_of(const Graph& graph, ParameterId id) {
  return id == kNone ? UserOptimizerState::kRest : "own/state/" + graph.parameters[id].name;
}

}  // namespace

int UserOptimizerState::holder(ParameterId id) const {
  if (writers_ == Writers::this_replica) return model_.worker().id;
  return id == kNone ? model_.worker().leader : model_.store().runs(id).front().device;
}

// The bytes are made twice, because keeping them all would double the state's memory.
UserOptimizerState::UserOptimizerState(const ModelPart& model, const UserOptimizer* optimizer,
                                       Writers writers)
    : model_(model), optimizer_(optimizer), writers_(writers) {
  if (optimizer == nullptr) return;
  const Worker& worker = model.worker();
  const auto count = static_cast<ParameterId>(model.graph().parameters.size());
  std::vector<double> sizes;
  for (ParameterId id = kNone; id < count; ++id, worker.heartbeat.tick()) {
    sizes.push_back(holder(id) == worker.id ? static_cast<double>(optimizer->save(id).size()) : 0);
    if (id == kNone || !model.store().is_pooled(id)) continue;
    int number = 0;
    for (const at::Tensor& tensor : optimizer->pooled_state(id)) {
      const std::string name =
          fmt::format("own/shards/{}/{}", model.graph().parameters[id].name, number++);
      pooled_.emplace_back(file_entry(name, tensor.sizes().vec(), tensor.scalar_type()), tensor);
    }
  }
  const Group group = writers == Writers::all ? worker.active : Group{worker.id};
  const auto rows = worker.gather(group, sizes);
  for (ParameterId id = kNone; id < count; ++id) {
    const int64_t size = std::llround(rows[rank_in(group, holder(id))][id - kNone]);
    if (size > 0)
      serialized_.emplace_back(file_entry(name_of(model.graph(), id), {size}, at::kByte), id);
  }
}

std::vector<TensorFile::Tensor> UserOptimizerState::tensors() const {
  std::vector<TensorFile::Tensor> all;
  all.reserve(serialized_.size() + pooled_.size());
  for (const auto& [tensor, id] : serialized_) all.push_back(tensor);
  for (const auto& [tensor, values] : pooled_) all.push_back(tensor);
  return all;
}

void UserOptimizerState::write(StateWriter& writer) const {
  for (const auto& [tensor, id] : serialized_) {
    const int from = holder(id);
    const int64_t size = tensor.shape.front();
    const std::string bytes = model_.worker().id == from ? optimizer_->save(id) : "";
    if (model_.worker().id == from && std::ssize(bytes) != size)
      throw Error(Failure::user, "{} changed while it was being saved", tensor.name);
    writer.write(tensor, {{from, {0, size}, as_tensor(bytes)}});
  }
  for (const auto& [tensor, values] : pooled_) writer.write(tensor, model_.store().runs(values));
}

void UserOptimizerState::load(const SharedFile& file, const ModelPart& model,
                              const UserOptimizer& optimizer) {
  const TensorFile tensors = TensorFile::open(file.descriptor, file.name);
  for (ParameterId id = kNone; id < std::ssize(model.graph().parameters); ++id) {
    if (id != kNone && !model.store().value(id).defined()) continue;
    model.worker().heartbeat.tick();
    if (const std::string bytes = tensors.read_bytes(name_of(model.graph(), id)); !bytes.empty())
      optimizer.load(id, bytes, descriptor_path(file.descriptor));
  }
}

}  // namespace abreast::engine
