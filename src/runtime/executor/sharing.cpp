#include "runtime/executor/sharing.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

namespace abreast::engine {

std::shared_ptr<const Sharing> share_micro_batch(const Plan& plan, const Stage& stage,
                                                 int64_t batch_size, int64_t micro_batch,
                                                 Communicator* replicas,
                                                 const std::shared_ptr<sharding::Mesh>& mesh) {
  const int64_t count = divide_up(batch_size, plan.micro_batch_size);
  const Group devices = stage.devices();
  std::vector<Range> rows(devices.size() * count);
  for (int64_t index = 0; index < count; ++index) {
    const std::vector<Range> shares = share_positions(stage, plan.micro_batch(index, batch_size));
    for (size_t i = 0; i < shares.size(); ++i)
      rows[rank_in(devices, stage.replicas[i].device) * count + index] = shares[i];
  }
  Sharing sharing{.replicas = replicas};
  bool has_idle = false;
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    const bool is_idle = rows[rank * count + micro_batch].empty();
    has_idle |= is_idle;
    if (!is_idle) sharing.shape_source = rank;
  }
  if (!has_idle) sharing.shape_source.reset();
  mesh->rank = static_cast<int>((replicas != nullptr ? replicas->rank() : 0) * count + micro_batch);
  mesh->defers_sums = true;
  mesh->divides_new_tensors = count == 1;
  mesh->has_local_batch_norm = plan.batch_norm == BatchNorm::local;
  sharing.partition = std::make_shared<sharding::Partition>(mesh, std::move(rows));
  return std::make_shared<Sharing>(std::move(sharing));
}

sharding::PartitionPtr partition_of(const Step& step) {
  return step.sharing && step.sharing->partition->rows().size() > 1 ? step.sharing->partition
                                                                    : nullptr;
}

UserCodeScope::UserCodeScope(const Step& step, RandomKey key, c10::Device device)
    : batch_(partition_of(step)) {
  seed_generators(step.random.bits(static_cast<int64_t>(key.bits(0))), device);
}

void seed_generators(uint64_t seed, c10::Device device) {
  for (const c10::Device own : {c10::Device(c10::kCPU), device}) {
    if (!own.is_cpu() && !own.is_cuda()) continue;
    at::Generator generator = at::globalContext().defaultGenerator(own);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

MirrorCommunicator& MirrorCommunicator::instance() {
  static MirrorCommunicator mirror;
  return mirror;
}

Work MirrorCommunicator::start_all_reduce(const at::Tensor& /*tensor*/) {
  ++collectives_;
  return {};
}

Work MirrorCommunicator::start_all_gather(const at::Tensor& mine, const at::Tensor& all) {
  all.view({size(), -1}).copy_(mine.view({1, -1}));
  return start_all_reduce(mine);
}

Work MirrorCommunicator::start_broadcast(const at::Tensor& /*tensor*/, int /*root*/) {
  throw internal_error("a made-up rank cannot broadcast");
}

Work MirrorCommunicator::start_exchange(const std::vector<Transfer>& /*sends*/,
                                        const std::vector<Transfer>& /*receives*/) {
  throw internal_error("a made-up rank cannot send");
}

std::shared_ptr<const Sharing> share_with_mirror(int64_t own, int64_t batch_size,
                                                 BatchNorm batch_norm) {
  const auto mesh = std::make_shared<sharding::Mesh>(
      sharding::Mesh{.group = &MirrorCommunicator::instance(),
                     .defers_sums = true,
                     .divides_new_tensors = false,
                     .has_local_batch_norm = batch_norm == BatchNorm::local});
  std::vector<Range> rows{{0, own}};
  if (own < batch_size) rows.push_back({own, batch_size});
  return std::make_shared<Sharing>(Sharing{std::make_shared<sharding::Partition>(mesh, rows)});
}

// Each tensor travels as its type, its rank and its sizes. An undefined one has the rank 0.
std::vector<at::Tensor> with_known_shapes(std::vector<at::Tensor> tensors, Communicator& replicas,
                                          int shape_source, bool has_samples, c10::Device device) {
  std::vector<int64_t> numbers;
  for (const at::Tensor& tensor : tensors) {
    numbers.push_back(tensor.defined() ? static_cast<int64_t>(tensor.scalar_type()) : 0);
    numbers.push_back(tensor.defined() ? tensor.dim() : 0);
    if (tensor.defined())
      numbers.insert(numbers.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  const auto from_source = [&](const std::vector<int64_t>& mine) {
    const at::Tensor sent = at::tensor(mine, at::kLong).to(device);
    replicas.broadcast(sent, shape_source).wait();
    const at::Tensor host = sent.cpu();
    return std::vector(host.const_data_ptr<int64_t>(),
                       host.const_data_ptr<int64_t>() + mine.size());
  };
  numbers.resize(from_source({std::ssize(numbers)}).front());
  numbers = from_source(numbers);
  if (has_samples) return tensors;

  tensors.clear();
  for (auto next = numbers.begin(); next != numbers.end(); next += 2 + next[1]) {
    Shape shape(next + 2, next + 2 + next[1]);
    at::Tensor& tensor = tensors.emplace_back();
    if (shape.empty()) continue;
    shape.front() = 0;
    tensor = at::empty(shape, at::TensorOptions(static_cast<at::ScalarType>(*next)).device(device));
  }
  return tensors;
}

}  // namespace abreast::engine
