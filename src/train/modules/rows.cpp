#include "train/modules/rows.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <unordered_set>

#include "runtime/executor/sharing.h"

namespace abreast::engine {
namespace {

// A gradient that left the function by another way than its inputs would be this rank's alone.
void check_enclosed(const Tensors& results, const Tensors& inputs, uint64_t first_node) {
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  for (const at::Tensor& input : inputs) seen.insert(input.grad_fn().get());
  std::vector<const torch::autograd::Node*> waiting;
  for (const at::Tensor& result : results) {
    if (result.requires_grad())
      waiting.push_back(torch::autograd::impl::gradient_edge(result).function.get());
  }
  while (!waiting.empty()) {
    const torch::autograd::Node* node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    if (node->next_edges().empty() || node->sequence_nr() < first_node) {
      throw Error(Failure::user,
                  "a per_sample function uses a tensor that needs a gradient, and that is neither "
                  "one of its arguments nor a parameter of its module")
          .with_hint("pass that tensor as an argument, with None for it in in_dims");
    }
    for (const torch::autograd::Edge& edge : node->next_edges())
      waiting.push_back(edge.function.get());
  }
}

}  // namespace

bool is_ordinary(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOthers({Key::Python, Key::Functionalize, Key::FuncTorchBatched,
                                         Key::FuncTorchGradWrapper,
                                         Key::FuncTorchDynamicLayerFrontMode, Key::Tracer});
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !(tensor.key_set() | c10::impl::tls_local_dispatch_key_set().included_).has_any(kOthers) &&
         tensor.numel() > 0 && !tensor._fw_grad(0).defined();
}

std::optional<sharding::Placement> samples_of(const at::Tensor& tensor) {
  std::optional<sharding::Placement> placement = sharding::placement_of(tensor);
  return placement && placement->axis == 0 && is_ordinary(tensor) ? placement : std::nullopt;
}

at::Tensor divided(const at::Tensor& input) {
  if (!sharding::is_whole(input) || input.dim() < 2) return input;
  const sharding::PartitionPtr batch = sharding::BatchScope::for_plain_inputs();
  if (!batch || !is_ordinary(input) || input.size(0) != batch->size() ||
      sharding::placement_of(input))
    return input;
  return sharding::mark_rows_differentiably(sharding::gather_differentiably(input), {batch});
}

Tensors by_rows_if_any(const std::optional<sharding::Placement>& placement, const Tensors& inputs,
                       const sharding::RowAxes& axes, const sharding::TensorFunction& function,
                       const sharding::RowAxes& result_axes, sharding::Layouts layouts) {
  if (placement) return sharding::by_rows(*placement, inputs, axes, function, result_axes, layouts);
  Tensors plain(inputs.size());
  std::ranges::transform(inputs, plain.begin(), sharding::gather_differentiably);
  const sharding::BatchScope undivided(nullptr);
  return function(plain);
}

Tensors call_per_sample(const sharding::TensorFunction& function, const Tensors& inputs,
                        const sharding::RowAxes& axes) {
  std::optional<sharding::Placement> placement;
  std::optional<int64_t> size;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!axes[i]) continue;
    if (*axes[i] >= inputs[i].dim() ||
        inputs[i].size(*axes[i]) != size.value_or(inputs[i].size(*axes[i]))) {
      throw Error(
          Failure::user,
          "a per_sample function was given the shape {}, which lacks the samples along axis {}",
          format_shape(inputs[i].sizes().vec()), *axes[i])
          .with_hint("say in in_dims which axis has the samples, or None if all of them share it");
    }
    size = inputs[i].size(*axes[i]);
    const std::optional<sharding::Placement> own = sharding::placement_of(inputs[i]);
    if (!placement && own && own->axis == axes[i]) placement = own;
  }
  return by_rows_if_any(placement, inputs, axes, [&](const Tensors& rows) {
    if (!placement) return function(rows);
    const OwnRandomStream stream(*placement->partition, rows.front().device());
    const uint64_t first_node = at::sequence_number::peek();
    Tensors results = function(rows);
    check_enclosed(results, rows, first_node);
    return results;
  });
}

OwnRandomStream::OwnRandomStream(const sharding::Partition& partition, c10::Device device) {
  const RandomKey key = draw_key();
  for (const c10::Device own : {c10::Device(c10::kCPU), device}) {
    const at::Generator& generator = at::globalContext().defaultGenerator(own);
    states_.emplace_back(generator, generator.get_state());
  }
  seed_generators(key.bits(partition.own().begin), device);
}

OwnRandomStream::~OwnRandomStream() {
  for (auto& [generator, state] : states_) generator.set_state(state);
}

RandomKey draw_key() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return RandomKey(generator.get<at::CPUGeneratorImpl>()->random64());
}

}  // namespace abreast::engine
