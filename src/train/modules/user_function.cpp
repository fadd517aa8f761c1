#include "train/modules/user_function.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "runtime/executor/elements.h"
#include "runtime/executor/sharing.h"
#include "runtime/sharding/gradient_hook.h"
#include "runtime/sharding/pooled_tensor.h"
#include "runtime/sharding/sharded_tensor.h"

namespace abreast::engine {
namespace {

// Adds this rank's term of a parameter's gradient to the store's sum. A trial gives it an empty
// one.
class StoreSink final : public sharding::GradientSink {
 public:
  StoreSink(at::Tensor sum, sharding::PartitionPtr partition,
            std::function<void(bool)> after_adding)
      : sum_(std::move(sum)),
        partition_(std::move(partition)),
        after_adding_(std::move(after_adding)) {}

  bool is_only_rank() const override { return !partition_; }
  at::Tensor terms() override {
    has_terms_ = sum_.numel() > 0 && !sharding::is_pooled(sum_);
    return has_terms_ ? sum_ : at::Tensor();
  }
  void add(const at::Tensor& gradient) override {
    if (gradient.defined() && sharding::is_pooled(sum_)) {
      sharding::accumulate(sum_, gradient.detach());
    } else if (gradient.defined()) {
      const at::Tensor term =
          partition_ ? sharding::local_term(gradient, *partition_, "a gradient") : gradient;
      if (term.defined() && sum_.numel() > 0) sum_.add_(term.detach());
    }
    after_adding_(has_terms_ || gradient.defined());
  }

 private:
  at::Tensor sum_;
  sharding::PartitionPtr partition_;
  std::function<void(bool has_gradient)> after_adding_;
  bool has_terms_ = false;
};

at::Tensor as_batch(const at::Tensor& rows, const sharding::PartitionPtr& partition) {
  return partition ? sharding::from_local(rows, {partition}) : rows;
}

at::Tensor own_rows(const at::Tensor& batch, const sharding::PartitionPtr& partition) {
  if (!batch.defined() || !partition) return batch;
  return sharding::local_rows(batch, {partition}, "the end of a module");
}

// Saved: the inputs' leaves, the parameters' leaves, and the outputs.
class UserFunction final : public Operation {
 public:
  UserFunction(UserNode node, const Graph& graph)
      : node_(std::move(node)), key_(RandomKey(0).with(std::ssize(graph.nodes))) {
    for (const ParameterId id : node_.parameters) parameters_.push_back(graph.parameters[id]);
  }

  bool takes_half(c10::Device /*device*/) const override { return true; }
  bool has_open_shapes() const override { return true; }
  Tensors example_inputs() const override { return node_.example_inputs; }

  void forward_without_samples(Call& call) const override {
    if (!node_.is_per_sample) forward(call, {});
  }
  void backward_without_samples(Call& call) const override {
    if (!node_.is_per_sample) backward(call, {});
  }

  // The call's statistics have one entry, only to show that it has run.
  Tensors forward(Call& call, const Tensors& given) const override {
    const Tensors leaves = leaves_for(call, /*is_repeat=*/!call.statistics.empty());
    call.statistics.resize(1);
    if (node_.is_per_sample) call.step.sharing.reset();
    const Sharing* sharing = call.step.sharing.get();
    const sharding::PartitionPtr partition = partition_of(call.step);
    Tensors inputs = sharing != nullptr && sharing->shape_source
                         ? with_known_shapes(given, *sharing->replicas, *sharing->shape_source,
                                             !call.step.positions.empty(), call.device)
                         : given;
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = as_batch(inputs[i].detach(), partition)
                      .requires_grad_(call.backward_follows && call.wants_gradient[i]);
    }
    Tensors outputs;
    with_parameters(leaves, [&] {
      const UserCodeScope scope(call.step,
                                node_.is_per_sample ? key_.with(call.step.positions.begin) : key_,
                                call.device);
      const c10::AutoGradMode tracing(call.backward_follows);
      outputs = node_.run(inputs, call.step.training);
    });
    if (call.backward_follows) {
      for (const Tensors* tensors :
           std::initializer_list<const Tensors*>{&inputs, &leaves, &outputs})
        call.saved.insert(call.saved.end(), tensors->begin(), tensors->end());
    }
    for (at::Tensor& output : outputs) {
      if (output.dim() == 0 || output.size(0) != inputs.front().size(0))
        throw bad_input("'{}' must give tensors with the batch as their first axis", name());
      output = own_rows(output.detach(), partition);
    }
    return outputs;
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    const sharding::PartitionPtr partition = partition_of(call.step);
    const auto saved = std::span(call.saved);
    const auto inputs = saved.first(call.wants_gradient.size());
    const auto leaves = saved.subspan(inputs.size(), parameters_.size());
    const auto outputs = saved.subspan(inputs.size() + leaves.size());
    const std::vector<bool> have_gradients =
        agree_on_gradients(call, output_gradients, outputs.size());
    Tensors roots;
    Tensors gradients;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].requires_grad() || !have_gradients[i]) continue;
      roots.push_back(outputs[i]);
      gradients.push_back(call.step.positions.empty() ? no_rows_of(outputs[i], partition)
                                                      : as_batch(output_gradients[i], partition));
    }
    const std::vector<std::shared_ptr<void>> diversions = divert_gradients(call, leaves, partition);
    with_parameters({leaves.begin(), leaves.end()}, [&] {
      const UserCodeScope scope(call.step, key_.with("backward"), call.device);
      if (!roots.empty()) torch::autograd::backward(roots, gradients);
    });
    for (const at::Tensor& leaf : leaves) {
      if (leaf.grad().defined())
        torch::autograd::backward({leaf}, {std::exchange(leaf.mutable_grad(), {})});
    }
    if (nesting_ == Nesting::unknown && !roots.empty()) nesting_ = Nesting::none;

    Tensors input_gradients;
    for (const at::Tensor& input : inputs)
      input_gradients.push_back(own_rows(input.grad(), partition));
    return input_gradients;
  }

 private:
  // Reentrant checkpointing runs one backward pass inside another, so a parameter may get several
  // gradients, and its bucket must wait for the end.
  enum class Nesting { unknown, none, some };

  const std::string& name() const {
    static const std::string unnamed = "the model";
    return node_.layers.empty() ? unnamed : node_.layers.front();
  }

  static at::Tensor no_rows_of(const at::Tensor& output, const sharding::PartitionPtr& partition) {
    Shape shape = output.sizes().vec();
    shape.front() = 0;
    return as_batch(at::empty(shape, output.options()), partition);
  }

  // A replica with no samples has not been given any gradients, and must learn which there are.
  static std::vector<bool> agree_on_gradients(const Call& call, const Tensors& given,
                                              size_t count) {
    std::vector<double> flags(count);
    std::ranges::transform(given, flags.begin(), &at::Tensor::defined);
    if (const Sharing* sharing = call.step.sharing.get();
        sharing != nullptr && sharing->shape_source)
      flags = gather_numbers(*sharing->replicas, call.device, flags)[*sharing->shape_source];
    return {flags.begin(), flags.end()};
  }

  std::vector<std::shared_ptr<void>> divert_gradients(
      const Call& call, std::span<const at::Tensor> leaves,
      const sharding::PartitionPtr& partition) const {
    std::vector<std::shared_ptr<void>> diversions;
    const auto task = std::make_shared<int>(-1);
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (!leaves[i].requires_grad()) continue;
      const auto after_adding = [this, &call, i, task](bool has_gradient) {
        if (node_.used && has_gradient) node_.used->ids.insert(node_.parameters[i]);
        note_task(*task, call);
        if (nesting_ == Nesting::none && call.after_gradient) call.after_gradient(i);
      };
      diversions.push_back(sharding::divert_gradients(
          leaves[i], std::make_shared<StoreSink>(call.gradients[i], partition, after_adding)));
    }
    return diversions;
  }

  void note_task(int& first_task, const Call& call) const {
    const int task = torch::autograd::get_current_graph_task_id();
    if (first_task < 0) first_task = task;
    if (task == first_task) return;
    if (nesting_ == Nesting::none && call.after_gradient) {
      throw bad_input("'{}' has begun to use reentrant checkpointing after its first step", name())
          .with_hint("pass use_reentrant=False to checkpoint()");
    }
    nesting_ = Nesting::some;
  }

  void with_parameters(const Tensors& parameters, const std::function<void()>& work) const {
    node_.bind(parameters);
    try {
      work();
    } catch (const std::exception&) {
      node_.bind({});
      throw;
    }
    node_.bind({});
  }

  // The leaves have version counters of their own, where the views of one bucket would share one.
  Tensors leaves_for(const Call& call, bool is_repeat) const {
    Tensors leaves;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const bool has_moved = is_repeat && parameters_[i].role == Parameter::Role::statistic;
      leaves.push_back(has_moved ? call.parameters[i].clone() : call.parameters[i].variable_data());
      leaves.back().requires_grad_(call.backward_follows && call.gradients[i].defined());
    }
    return leaves;
  }

  UserNode node_;
  RandomKey key_;
  std::vector<Parameter> parameters_;
  mutable Nesting nesting_ = Nesting::unknown;
};

}  // namespace

std::vector<ValueId> add_user_node(Graph& graph, UserNode node) {
  if (node.example_inputs.empty()) {
    for (const ValueId input : node.inputs)
      node.example_inputs.push_back(made_up_samples(graph, input));
  }
  const Tensors examples = std::exchange(node.example_outputs, {});
  std::vector<Shape> shapes;
  shapes.reserve(examples.size());
  for (const at::Tensor& example : examples) shapes.push_back(example.sizes().slice(1).vec());
  Node added{.layers = node.layers,
             .inputs = node.inputs,
             .parameters = node.parameters,
             .recipe = node.recipe};
  added.operation = std::make_shared<UserFunction>(std::move(node), graph);
  const std::vector<ValueId> outputs = graph.add_node(std::move(added), shapes);
  for (size_t i = 0; i < outputs.size(); ++i)
    set_type(graph, outputs[i], examples[i].scalar_type());
  return outputs;
}

at::Tensor made_up_samples(const Graph& graph, ValueId value) {
  return at::full({}, 0.01).to(type_of(graph, value)).expand(batched(2, graph.values[value]));
}

bool are_probabilities(const at::Tensor& output) {
  auto maker = output.grad_fn();
  const auto is = [&](std::initializer_list<const char*> kinds) {
    return maker && std::ranges::any_of(
                        kinds, [&](const char* kind) { return maker->name().starts_with(kind); });
  };
  while (is({"View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute",
             "Transpose", "Alias"}))
    maker = maker->next_edge(0).function;
  return is({"Sigmoid", "Softmax"});
}

}  // namespace abreast::engine
