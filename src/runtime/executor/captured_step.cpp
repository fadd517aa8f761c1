#include "runtime/executor/captured_step.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include "base/error.h"
#include "runtime/device/transfers.h"

namespace abreast::engine {
namespace {

Tensors clones_of(Tensors tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.clone();
  return tensors;
}

ValueMap empty_twins(ValueMap values) {
  for (auto& [value, tensor] : values)
    tensor = at::empty_like(tensor, at::MemoryFormat::Contiguous);
  return values;
}

ValueMap graph_outputs(const Graph& graph, ValueMap values) {
  std::erase_if(values, [&](const auto& entry) {
    return std::ranges::find(graph.outputs, entry.first) == graph.outputs.end();
  });
  return values;
}

// Atomic additions come in any order, so two runs need not agree to the bit. Values that have
// overflowed, as they may under a loss scale, are left out.
bool agrees(const at::Tensor& replayed, const at::Tensor& eager) {
  const auto finite = [](const at::Tensor& x) { return x.to(at::kFloat).nan_to_num(0, 0, 0); };
  return finite(replayed).dist(finite(eager)).le(finite(eager).norm().mul(1e-3)).item<bool>();
}

}  // namespace

bool CapturedStep::suits(const StageContext& stage) {
  return stage.store.options().device().is_cuda() &&
         stage.nodes.size() == std::ssize(stage.graph.nodes) && !stage.recompute &&
         stage.store.pool() == nullptr &&
         (stage.batch_group == nullptr || !has_statistics(stage.graph)) &&
         std::ranges::none_of(stage.graph.nodes,
                              [](const Node& node) { return node.operation->has_open_shapes(); });
}

// The check's random key is not the one that the capture sees, so a draw that was recorded as a
// constant shows. The outputs stand in for their own gradients.
CapturedStep::CapturedStep(const StageContext& stage, const Step& step, const ValueMap& inputs)
    : stage_(stage),
      graph_(make_cuda_graph(stage.store.options().device())),
      inputs_(empty_twins(inputs)) {
  const auto restore = [this, before = clones_of(state())] {
    for (size_t i = 0; const at::Tensor& tensor : state()) tensor.copy_(before[i++]);
  };
  const auto restore_at_the_end = c10::make_scope_exit(restore);
  const auto results_with = [&](const ValueMap& outputs) {
    Tensors results = state();
    for (const auto& [value, tensor] : outputs) results.push_back(tensor);
    return results;
  };

  Step check = step;
  check.random = step.random.with("check");
  check.replayed_bits = [&](int64_t index) {
    bit_indices_.push_back(index);
    return at::full({1}, static_cast<int64_t>(check.random.bits(index)),
                    stage.store.options().dtype(at::kLong));
  };
  ValueMap outputs;
  run_without_waiting([&] {
    StageRun run(stage, check);
    outputs = graph_outputs(stage.graph, run.forward(inputs));
    run.backward(outputs, [](NodeId) {});
  });
  const Tensors expected = clones_of(results_with(outputs));
  restore();

  capture(step, outputs);
  const ValueMap replayed = forward(check.random, inputs);
  backward(outputs);
  if (!std::ranges::equal(results_with(replayed), expected, agrees))
    throw internal_error("its first replay did not give the eager step's results");
}

void CapturedStep::capture(Step step, const ValueMap& outputs) {
  bits_ = at::empty({std::ssize(bit_indices_)}, stage_.store.options().dtype(at::kLong));
  step.replayed_bits = [&](int64_t index) {
    return bits_.narrow(0, std::ranges::find(bit_indices_, index) - bit_indices_.begin(), 1);
  };
  output_gradients_ = empty_twins(outputs);
  StageRun run(stage_, step);
  graph_->capture([&] { outputs_ = graph_outputs(stage_.graph, run.forward(inputs_)); });
  graph_->capture([&] { run.backward(output_gradients_, [](NodeId) {}); });
}

ValueMap CapturedStep::forward(RandomKey random, const ValueMap& inputs) {
  if (!bit_indices_.empty()) {
    const at::Tensor bits = at::empty(bits_.sizes(), at::kLong);
    std::ranges::transform(bit_indices_, bits.data_ptr<int64_t>(),
                           [&](int64_t index) { return static_cast<int64_t>(random.bits(index)); });
    bits_.copy_(upload(bits, bits_.device()));
  }
  for (const auto& [value, tensor] : inputs_) tensor.copy_(inputs.at(value));
  graph_->replay(0);
  ValueMap outputs = outputs_;
  for (auto& [value, tensor] : outputs) tensor = tensor.clone();  // a caller may keep them
  return outputs;
}

void CapturedStep::backward(const ValueMap& output_gradients) {
  for (const auto& [value, tensor] : output_gradients_)
    output_gradients.contains(value) ? tensor.copy_(output_gradients.at(value)) : tensor.zero_();
  graph_->replay(1);
}

Tensors CapturedStep::state() const {
  Tensors state;
  for (const ParameterStore::Flat& bucket : stage_.store.buckets())
    state.push_back(bucket.gradients);
  for (const ParameterStore::Flat& flat : stage_.store.statistics()) state.push_back(flat.values);
  std::erase_if(state, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return state;
}

}  // namespace abreast::engine
