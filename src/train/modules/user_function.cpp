#include "train/modules/user_function.h"

#include <ATen/Context.h>
#include <ATen/ops/full.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>

#include "runtime/comm/communicator.h"
#include "runtime/executor/elements.h"
#include "train/modules/replica_context.h"

namespace abreast::engine {
namespace {

// What the code draws is then the same in a recomputation and after a restart, and differs between
// replicas.
void seed_generators(uint64_t seed, c10::Device device) {
  for (const c10::Device own : {c10::Device(c10::kCPU), device}) {
    if (!own.is_cpu() && !own.is_cuda()) continue;
    at::Generator generator = at::globalContext().defaultGenerator(own);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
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

  Tensors forward(Call& call, const Tensors& inputs) const override {
    if (!is_doubled(call)) return run(call, inputs);
    Tensors outputs = run(call, repeated(inputs, 2, inputs.front().device()));
    for (at::Tensor& output : outputs) output = output.narrow(0, 0, 1);
    return outputs;
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    const size_t input_count = call.wants_gradient.size();
    const auto first_output =
        call.saved.begin() + static_cast<int64_t>(input_count + parameters_.size());
    const Tensors leaves(call.saved.begin() + static_cast<int64_t>(input_count), first_output);
    Tensors roots;
    Tensors gradients;
    for (auto output = first_output; output != call.saved.end(); ++output) {
      const at::Tensor gradient =
          output_gradients.empty() ? at::Tensor() : output_gradients[output - first_output];
      // The replicas' normalisations need this one's zeros.
      if (!output->requires_grad() || (!gradient.defined() && !normalizes())) continue;
      roots.push_back(*output);
      gradients.push_back(
          gradient.defined() && !is_doubled(call) ? gradient : output->new_zeros(output->sizes()));
      if (gradient.defined() && is_doubled(call)) gradients.back().narrow(0, 0, 1).copy_(gradient);
    }
    ReplicaContext context = sharing_of(call);
    context.adds_in_place = true;
    with_parameters(leaves, context, [&] {
      if (!roots.empty()) torch::autograd::backward(roots, gradients);
    });
    note_used(call, leaves);

    Tensors input_gradients;
    for (const at::Tensor& input : std::span(call.saved).first(input_count)) {
      const at::Tensor& gradient = input.grad();
      input_gradients.push_back(gradient.defined() && is_doubled(call) ? gradient.narrow(0, 0, 1)
                                                                       : gradient);
    }
    return input_gradients;
  }

  // Only the code itself knows its collectives, so it runs on a dummy batch.
  void forward_without_samples(Call& call) const override {
    const bool communicates = call.batch_group != nullptr && (!order_ || normalizes());
    if (!call.step.training || call.parameters.empty() || !(communicates || node_.is_stateful))
      return;
    // Its replicas may go forward again without it, so it saves now for its backward pass.
    call.backward_follows = true;
    run(call, repeated(node_.example_inputs, 2, call.parameters.front().device()));
  }

  void backward_without_samples(Call& call) const override {
    if (!call.saved.empty() && normalizes()) backward(call, {});
  }

 private:
  static constexpr int kEnd = -1;

  bool is_doubled(const Call& call) const {
    return node_.needs_two_samples && call.step.positions.size() == 1;
  }
  bool normalizes() const { return order_ && order_->size() > 1; }

  ReplicaContext sharing_of(const Call& call) const {
    const bool shares = call.step.training && !call.parameters.empty();
    return {.group = shares ? call.batch_group : nullptr,
            .has_samples = !call.step.positions.empty(),
            .is_doubled = is_doubled(call)};
  }

  void with_parameters(const Tensors& parameters, const ReplicaContext& context,
                       const std::function<void()>& work) const {
    const ReplicaScope scope(context);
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
      at::Tensor& leaf = leaves.emplace_back(has_moved ? call.parameters[i].clone()
                                                       : call.parameters[i].variable_data());
      if (!call.backward_follows || !call.gradients[i].defined()) continue;
      leaf.requires_grad_();
      if (!call.step.positions.empty()) leaf.mutable_grad() = call.gradients[i].variable_data();
    }
    return leaves;
  }

  // The first of the call's statistics is there only to show that it has run.
  Tensors run(Call& call, const Tensors& given) const {
    const bool is_repeat = !call.statistics.empty();
    if (!is_repeat) call.statistics.emplace_back();
    const Tensors leaves = leaves_for(call, is_repeat);
    Tensors inputs;
    for (size_t i = 0; i < given.size(); ++i)
      inputs.push_back(
          given[i].detach().requires_grad_(call.backward_follows && call.wants_gradient[i]));

    std::vector<int> order;
    ReplicaContext context = sharing_of(call);
    std::tie(context.statistics, context.next_statistic) = std::pair(&call.statistics, 1);
    context.hook = [&](const at::Tensor& mark) {
      const auto is_it = [&](const at::Tensor& leaf) {
        return leaf.const_data_ptr() == mark.const_data_ptr();
      };
      check_turn(call, order,
                 static_cast<int>(std::ranges::find_if(leaves, is_it) - leaves.begin()));
    };
    seed_generators(
        call.step.random.with(static_cast<int64_t>(key_.bits(0))).bits(call.step.positions.begin),
        given.front().device());
    Tensors outputs;
    with_parameters(leaves, context, [&] {
      const c10::AutoGradMode tracing(call.backward_follows);
      outputs = node_.run(inputs, call.step.training);
    });
    if (context.group != nullptr && !is_repeat) {
      check_turn(call, order, kEnd);
      order_ = order;
    }
    if (call.backward_follows) {
      for (const Tensors* tensors :
           std::initializer_list<const Tensors*>{&inputs, &leaves, &outputs})
        call.saved.insert(call.saved.end(), tensors->begin(), tensors->end());
    }
    for (at::Tensor& output : outputs) output = output.detach();
    return outputs;
  }

  // On the first run, the replicas compare each normalisation before its collective. From then on
  // each checks that it keeps to that order.
  void check_turn(const Call& call, std::vector<int>& order, int turn) const {
    std::vector<int> expected;
    if (order_) {
      expected.push_back(order_->at(order.size()));
    } else {
      for (const auto& row : gather_numbers(*call.batch_group, call.parameters.front().device(),
                                            {static_cast<double>(turn)}))
        expected.push_back(static_cast<int>(row[0]));
    }
    order.push_back(turn);
    for (const int other : expected) {
      if (other == turn) continue;
      const auto odd = static_cast<size_t>(turn == kEnd || other == kEnd ? std::max(turn, other)
                                                                         : std::min(turn, other));
      throw normalization_in_branch(odd < parameters_.size() ? parameters_[odd].name
                                                             : node_.layers.front());
    }
  }

  void note_used(const Call& call, const Tensors& leaves) const {
    for (size_t i = 0; node_.used && !call.step.positions.empty() && i < leaves.size(); ++i) {
      if (leaves[i].grad().defined() && leaves[i].grad()._version() > 0)
        node_.used->ids.insert(node_.parameters[i]);
    }
  }

  UserNode node_;
  RandomKey key_;
  std::vector<Parameter> parameters_;
  mutable std::optional<std::vector<int>>
      order_;  // of its normalisations, by parameter, and then kEnd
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
             .recipe = node.recipe,
             .normalizes = node.normalizes};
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

Error normalization_in_branch(const std::string& name) {
  return bad_input(
             "the batch normalisation '{}' is in a branch that depends on the data, or has "
             "changed its mode since the first step, so its statistics cannot span the devices",
             name.substr(0, name.rfind('.')))
      .with_hint(
          "move it out of the branch, use a normalisation of each sample such as GroupNorm, or set "
          "--batch-norm local. Call its eval() before training, or between two calls of fit()");
}

}  // namespace abreast::engine
