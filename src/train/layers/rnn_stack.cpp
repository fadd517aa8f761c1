#include "train/layers/rnn_stack.h"

#include <algorithm>

#include "kernels/rnn.h"
#include "runtime/device/threads.h"
#include "train/layers/rnn_library.h"

namespace abreast::engine {
namespace {

kernels::RnnLayout layout_for(const RnnStack::Form& form, const at::Tensor& input) {
  std::vector<int64_t> units;
  std::ranges::transform(form.layers, std::back_inserter(units), &RnnStack::Layer::units);
  return {form.cell, input.size(1), input.size(2), units, form.return_sequences};
}

template <typename T>
std::vector<kernels::RnnArrays<T>> arrays_of(const RnnStack::Form& form, const Tensors& tensors) {
  auto tensor = tensors.begin();
  const auto next = [&]() -> T* {
    const at::Tensor& taken = *tensor++;
    return taken.defined() ? taken.data_ptr<float>() : nullptr;
  };
  std::vector<kernels::RnnArrays<T>> arrays;
  arrays.reserve(form.layers.size());
  for (const RnnStack::Layer& layer : form.layers) {
    arrays.push_back({next(), next(), layer.has_bias ? next() : nullptr});
  }
  return arrays;
}

float* row(const at::Tensor& tensor, int64_t index) {
  return tensor.defined() ? tensor.data_ptr<float>() + index * tensor.stride(0) : nullptr;
}

const RnnStack* stack_of(const Node& node) {
  return dynamic_cast<const RnnStack*>(node.operation.get());
}

// Fewer samples than this do not repay a thread's own copy of the gradients.
constexpr int64_t kLeastSamples = 8;

}  // namespace

RnnStack::RnnStack(const Form& form)
    : form_(form), library_([form](const Tensors& inputs, const Tensors& parameters) {
        return Tensors{
            library_rnn(form, inputs[0], parameters, inputs.size() > 1 ? inputs[1] : at::Tensor())};
      }) {}

Tensors RnnStack::forward(Call& call, const Tensors& inputs) const {
  if (!inputs[0].is_cpu()) return library_.forward(call, inputs);
  const at::Tensor x = inputs[0].contiguous();
  const kernels::RnnLayout layout = layout_for(form_, x);
  const at::Tensor mask = inputs.size() > 1 ? inputs[1].contiguous() : at::Tensor();
  const bool keep = call.backward_follows;
  const at::Tensor packed = x.new_zeros({layout.packed_size});
  layout.pack(arrays_of<const float>(form_, call.parameters), keep, packed.data_ptr<float>());

  const int64_t samples = x.size(0);
  const int64_t units = form_.layers.back().units;
  const Parts parts(samples, kLeastSamples);
  const at::Tensor y = x.new_empty(form_.return_sequences ? Shape{samples, layout.steps, units}
                                                          : Shape{samples, units});
  const at::Tensor saved =
      x.new_empty({keep ? samples : parts.count() * kernels::kRnnTile, layout.saved_size});
  const at::Tensor scratch = x.new_empty({parts.count(), layout.scratch_size});
  parts.run([&](int64_t part, Range rows) {
    kernels::rnn_forward(
        layout, {.samples = rows.size(),
                 .packed = row(packed, 0),
                 .input = row(x, 0) + rows.begin * layout.input_size(),
                 .mask = mask.defined() ? row(mask, 0) + rows.begin * layout.steps : nullptr,
                 .output = row(y, rows.begin),
                 .saved = row(saved, keep ? rows.begin : part * kernels::kRnnTile),
                 .keep = keep,
                 .scratch = row(scratch, part)});
  });
  if (keep) call.saved = {x, packed, saved};
  return {y};
}

Tensors RnnStack::backward(Call& call, const Tensors& output_gradients) const {
  if (!output_gradients[0].is_cpu()) return library_.backward(call, output_gradients);
  const at::Tensor& x = call.saved[0];
  const at::Tensor dy = output_gradients[0].contiguous();
  const at::Tensor dx = call.wants_gradient[0] ? x.new_empty(x.sizes()) : at::Tensor();
  const kernels::RnnLayout layout = layout_for(form_, x);
  const Parts parts(x.size(0), kLeastSamples);
  const at::Tensor gradients = x.new_zeros({parts.count(), layout.gradient_size});
  const at::Tensor scratch = x.new_empty({parts.count(), layout.scratch_size});
  parts.run([&](int64_t part, Range rows) {
    kernels::rnn_backward(layout,
                          {.samples = rows.size(),
                           .packed = row(call.saved[1], 0),
                           .input = row(x, 0) + rows.begin * layout.input_size(),
                           .saved = row(call.saved[2], rows.begin),
                           .output_gradient = row(dy, 0) + rows.begin * layout.output_size(),
                           .input_gradient = row(dx, rows.begin),
                           .packed_gradients = row(gradients, part),
                           .scratch = row(scratch, part)});
  });
  for (int64_t part = 0; part < parts.count(); ++part) {
    layout.unpack_add(row(gradients, part), arrays_of<float>(form_, call.gradients));
  }
  return {dx};
}

bool can_fuse(const Node& first, const Node& second) {
  return stack_of(first) != nullptr && stack_of(second) != nullptr && first.inputs.size() == 1 &&
         stack_of(first)->form().cell == stack_of(second)->form().cell &&
         second.inputs == first.outputs;
}

void fuse_rnn_stacks(Graph& graph, const std::vector<std::string>& kept_apart) {
  const std::vector<int> uses = graph.use_counts();
  const auto append = [](auto& to, const auto& more) {
    to.insert(to.end(), more.begin(), more.end());
  };
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (nodes.empty() || !can_fuse(nodes.back(), node) || uses[node.inputs[0]] > 1 ||
        std::ranges::count(kept_apart, node.layers.front()) > 0) {
      nodes.push_back(std::move(node));
      continue;
    }
    Node& fused = nodes.back();
    RnnStack::Form form = stack_of(fused)->form();
    append(form.layers, stack_of(node)->form().layers);
    form.return_sequences = stack_of(node)->form().return_sequences;
    fused.operation = std::make_shared<RnnStack>(form);
    fused.name += "+" + node.name;
    fused.recipe += node.recipe;
    append(fused.layers, node.layers);
    append(fused.parameters, node.parameters);
    fused.outputs = node.outputs;
  }
  graph.nodes = std::move(nodes);
}

}  // namespace abreast::engine
