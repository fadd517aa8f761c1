#include "runtime/executor/precision.h"

#include <ATen/autocast_mode.h>

#include "runtime/executor/elements.h"

namespace abreast::engine {
namespace {

// Under autocast, LibTorch knows which operators gain from half precision, and which need float32.
class Autocast {
 public:
  Autocast(c10::DeviceType device, Precision precision) : device_(device) {
    at::autocast::set_autocast_cache_enabled(false);  // it would keep copies of stale weights
    at::autocast::set_autocast_dtype(device, scalar_type(precision));
    at::autocast::set_autocast_enabled(device, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { at::autocast::set_autocast_enabled(device_, false); }

 private:
  c10::DeviceType device_;
};

// Sets a call's precision, for as long as the node runs forward.
class NodeScope {
 public:
  NodeScope(const Node& node, Call& call, c10::Device device) {
    call.precision = node.operation->takes_half(device) ? node.precision : Precision::fp32;
    if (call.precision != Precision::fp32) autocast_.emplace(device.type(), node.precision);
  }

 private:
  std::optional<Autocast> autocast_;
};

void widen(const Graph& graph, const std::vector<ValueId>& values, Tensors& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = widened(graph, values[i], tensors[i]);
}

Tensors converted(const Graph& graph, const Node& node, const Call& call, Tensors inputs) {
  if (call.precision == Precision::fp32) widen(graph, node.inputs, inputs);
  for (size_t i = 0; i < inputs.size() && !node.operation->has_open_shapes(); ++i) {
    if (type_of(graph, node.inputs[i]) != at::kFloat) inputs[i] = inputs[i].to(at::kFloat);
  }
  return inputs;
}

}  // namespace

at::ScalarType scalar_type(Precision precision) {
  if (precision == Precision::fp32) return at::kFloat;
  return precision == Precision::bf16 ? at::kBFloat16 : at::kHalf;
}

at::Tensor widened(const Graph& graph, ValueId value, const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (type_of(graph, value) == at::kDouble) return tensor.to(at::kDouble);
  const bool is_narrow = at::isReducedFloatingType(tensor.scalar_type());
  return is_narrow && type_of(graph, value) == at::kFloat ? tensor.to(at::kFloat) : tensor;
}

void run_forward_without_samples(const Node& node, Call& call) {
  const NodeScope scope(node, call, call.device);
  node.operation->forward_without_samples(call);
}

Tensors run_forward(const Graph& graph, const Node& node, Call& call, Tensors inputs) {
  const NodeScope scope(node, call, inputs.empty() ? call.device : inputs.front().device());
  return node.operation->forward(call, converted(graph, node, call, std::move(inputs)));
}

at::Tensor forward_message(const Graph& graph, const Node& node, Call& call, Tensors inputs) {
  const NodeScope scope(node, call, call.device);
  return node.operation->forward_message(call, converted(graph, node, call, std::move(inputs)));
}

Tensors run_backward(const Graph& graph, const Node& node, Call& call, Tensors output_gradients) {
  if (call.precision == Precision::fp32) widen(graph, node.outputs, output_gradients);
  return node.operation->backward(call, output_gradients);
}

}  // namespace abreast::engine
