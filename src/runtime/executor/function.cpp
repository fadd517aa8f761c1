#include "runtime/executor/function.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>
#include <algorithm>

namespace abreast::engine {

// Each call traces a graph of its own from fresh leaves, so autograd never looks beyond the node.
// Saved: the inputs' leaves, the parameters' leaves, and the traced outputs.
Tensors Function::forward(Call& call, const Tensors& inputs) const {
  const c10::AutoGradMode tracing(call.backward_follows);
  if (!call.backward_follows) return body_(inputs, call.parameters);

  const auto leaves = [&](const Tensors& tensors, auto wanted) {
    Tensors result;
    for (size_t i = 0; i < tensors.size(); ++i) {
      result.push_back(tensors[i].detach().requires_grad_(wanted(i)));
    }
    call.saved.insert(call.saved.end(), result.begin(), result.end());
    return result;
  };
  const Tensors x = leaves(inputs, [&](size_t i) -> bool { return call.wants_gradient[i]; });
  const Tensors w = leaves(call.parameters, [&](size_t i) { return call.gradients[i].defined(); });
  Tensors outputs = body_(x, w);
  for (at::Tensor& output : outputs) {
    call.saved.push_back(output);
    output = output.detach();
  }
  return outputs;
}

Tensors Function::backward(Call& call, const Tensors& output_gradients) const {
  const size_t input_count = call.wants_gradient.size();
  const size_t leaf_count = input_count + call.parameters.size();
  Tensors roots;
  Tensors root_gradients;
  for (size_t i = 0; i < output_gradients.size(); ++i) {
    const at::Tensor& output = call.saved[leaf_count + i];
    if (!output_gradients[i].defined() || !output.requires_grad()) continue;
    roots.push_back(output);
    root_gradients.push_back(output_gradients[i]);
  }
  Tensors input_gradients(input_count);
  if (roots.empty()) return input_gradients;

  Tensors leaves;
  std::vector<size_t> places;
  for (size_t i = 0; i < leaf_count; ++i) {
    if (!call.saved[i].requires_grad()) continue;
    leaves.push_back(call.saved[i]);
    places.push_back(i);
  }
  const Tensors found = torch::autograd::grad(roots, leaves, root_gradients, /*retain_graph=*/false,
                                              /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0; i < found.size(); ++i) {
    if (places[i] < input_count) {
      input_gradients[places[i]] = found[i];
    } else if (found[i].defined()) {
      call.gradients[places[i] - input_count].add_(found[i]);
    }
  }
  return input_gradients;
}

at::Tensor gradient_of(const at::Tensor& scalar, const at::Tensor& leaf) {
  return torch::autograd::grad({scalar}, {leaf}).front();
}

Tensors gradients_of(const at::Tensor& scalar, const Tensors& leaves) {
  Tensors wanted;
  std::ranges::copy_if(leaves, std::back_inserter(wanted), &at::Tensor::requires_grad);
  const Tensors found = torch::autograd::grad({scalar}, wanted, {}, /*retain_graph=*/false,
                                              /*create_graph=*/false, /*allow_unused=*/true);
  Tensors gradients(leaves.size());
  auto next = found.begin();
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (leaves[i].requires_grad()) gradients[i] = *next++;
  }
  return gradients;
}

}  // namespace abreast::engine
