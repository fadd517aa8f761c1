// How Python describes models, data, losses and optimizers to a worker.

#include "models.h"

#include "frontends/keras/trial.h"
#include "runtime/executor/elements.h"
#include "runtime/sharding/pooled_tensor.h"
#include "train/loops/user_loop.h"

namespace abreast::engine::python {
namespace {

using Names = std::vector<std::string>;
using Ids = std::vector<int>;
using PythonValue = std::pair<ValueId, std::optional<ValueId>>;

void bind_graph(py::module_& module) {
  py::enum_<Parameter::Role>(module, "Role")
      .value("trainable", Parameter::Role::trainable)
      .value("statistic", Parameter::Role::statistic)
      .value("frozen", Parameter::Role::frozen);
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def_readwrite("outputs", &Graph::outputs)
      .def_property_readonly("parameter_count",
                             [](const Graph& graph) { return graph.parameters.size(); })
      .def("add_input", add_input_like)
      .def("made_up", made_up_samples)
      .def("add_parameter",
           [](Graph& graph, const std::string& name, const Shape& shape, Parameter::Role role,
              bool is_buffer) {
             return graph.add_parameter(
                 {.name = name, .shape = shape, .role = role, .is_buffer = is_buffer});
           })
      .def("set_type",
           [](Graph& graph, ParameterId id, const at::Tensor& like) {
             graph.parameters.at(id).element = element_of(like.scalar_type());
           })
      .def("let_thaw",
           [](Graph& graph, ParameterId id) { graph.parameters.at(id).may_thaw = true; })
      .def("add_node", [](Graph& graph, const Names& layers, const std::string& recipe,
                          const decltype(UserNode::bind)& bind, const decltype(UserNode::run)& run,
                          const Ids& inputs, const Ids& parameters, const Tensors& example_inputs,
                          const Tensors& example_outputs) {
        return add_user_node(
            graph, {layers, recipe, guarded(bind), guarded(run), false, inputs, parameters,
                    example_inputs, example_outputs, used_parameters()});
      });
  module.def("are_probabilities", are_probabilities);
}

using Adopt = std::function<void(const Tensors& values, const Tensors& gradients)>;
// It makes a weight that takes no memory, from its shape and an empty tensor of its type.
using MakeWeight = std::function<at::Tensor(const Shape&, const at::Tensor&)>;
using Measure = std::function<std::pair<int64_t, Shape>(int64_t samples, const MakeWeight&)>;

UserModel make_model(const std::string& name, const Graph& graph, const Names& layers,
                     const std::vector<std::pair<std::string, bool>>& outputs,
                     const std::vector<std::pair<std::string, std::string>>& placement,
                     const std::function<Graph()>& trace,
                     const std::function<void(ParameterId, const at::Tensor&)>& initialize,
                     const Adopt& adopt, const decltype(UserModel::other_tensors)& other_tensors,
                     const std::function<void()>& run_gradient_hooks,
                     const std::function<std::string()>& settings, const Measure& measure,
                     const decltype(ModelHooks::recompute)& recompute) {
  const auto measure_activations = [measure = guarded(measure)](
                                       int64_t samples, std::shared_ptr<sharding::Pool> pool) {
    const auto made_up = [pool = std::move(pool)](const Shape& shape, const at::Tensor& like) {
      const sharding::ShardLayout layout{pool, element_count(shape), {Range()}};
      return sharding::make_pooled(std::make_shared<const sharding::ShardLayout>(layout), like,
                                   shape, /*is_parameter=*/true);
    };
    const auto [peak, blocks] = measure(samples, made_up);
    return Activations{peak, blocks};
  };
  return model_of({name, graph, layers, outputs, placement, guarded(trace), guarded(initialize),
                   guarded(adopt), guarded(other_tensors), guarded(run_gradient_hooks),
                   guarded(settings), measure_activations, guarded(recompute)},
                  used_parameters());
}

std::shared_ptr<UserOptimizer> make_optimizer(
    int state_copies, int scratch_copies,
    const std::function<void(double, const Ids& unused)>& step,
    const std::function<std::string(ParameterId)>& save,
    const std::function<Tensors(ParameterId)>& pooled_state,
    const std::function<void(ParameterId, const py::bytes&, const std::string&)>& load) {
  const auto optimizer =
      std::make_shared<UserOptimizer>(UserOptimizer{.state_copies = state_copies,
                                                    .scratch_copies = scratch_copies,
                                                    .save = guarded(save),
                                                    .pooled_state = guarded(pooled_state)});
  optimizer->step = [step = guarded(step)](double rate) {
    step(rate, unused_parameters(ProgramWorker::join()->worker(), *used_parameters()));
  };
  optimizer->load = [load = guarded(load)](ParameterId id, const std::string& bytes,
                                           const std::string& path) {
    const py::gil_scoped_acquire held;
    load(id, py::bytes(bytes), path);
  };
  return optimizer;
}

Source by_sample(int64_t size,
                 const std::function<PythonBatch(const Shape& indices,
                                                 const std::vector<uint64_t>& seeds)>& fetch) {
  Source source{.samples = {{0, size}}};
  source.fetch = [fetch = guarded(fetch)](const Source::Request& request) {
    std::vector<uint64_t> seeds(request.samples.size());
    std::ranges::transform(request.samples, seeds.begin(),
                           [&](int64_t index) { return request.random.bits(index); });
    return batch_of(fetch(request.samples, seeds));
  };
  return source;
}

Source by_batch(int64_t batches, const std::function<PythonBatch(int64_t, int64_t)>& batch) {
  Source source{.batches = batches};
  source.batch = [batch = guarded(batch), checked = std::make_shared<int64_t>(-1)](int64_t epoch,
                                                                                   int64_t index) {
    Batch whole = batch_of(batch(epoch, index));
    // Once in an epoch is enough to find a shuffle that each worker has seeded for itself.
    if (std::exchange(*checked, epoch) != epoch)
      ProgramWorker::join()->desync_check(SyncPoint::step, {}, fingerprint(whole.inputs.front()));
    return whole;
  };
  return source;
}

using AddedLayer =
    std::tuple<std::vector<PythonValue>, std::vector<std::pair<ParameterId, std::string>>, Ids,
               std::vector<std::tuple<ParameterId, ParameterId, ParameterId, double>>>;
using AddLayer = std::function<AddedLayer(
    Graph*, const std::string& record, const std::string& call, const std::string& name,
    const std::string& scope, bool trainable, const std::vector<PythonValue>&)>;
using Values = std::function<at::Tensor(const at::Tensor& labels, const at::Tensor& output)>;
using State = std::vector<double>;
using Advance = std::function<at::Tensor(const State&, const at::Tensor& labels,
                                         const at::Tensor& output, const at::Tensor& weights)>;
// Its name, whether it is better higher, the size of its state, and what it does with that.
using StatefulMetric =
    std::tuple<std::string, bool, int64_t, Advance, std::function<double(const State&)>>;

MetricRule rule_of(const StatefulMetric& metric) {
  const auto& [name, is_better_higher, size, advance, result] = metric;
  MetricRule rule{name, Labels::own, is_better_higher, {}, /*sees_whole_batch=*/true, size};
  rule.result = [result = guarded(result)](std::span<const double> state) {
    return result({state.begin(), state.end()});
  };
  rule.advance = [advance = guarded(advance)](std::span<const double> state, const auto&... batch) {
    return advance({state.begin(), state.end()}, batch...);
  };
  return rule;
}

keras::CustomCode make_custom_code(
    const std::function<bool(const std::string&)>& takes, const AddLayer& add_layer,
    const std::function<Values(const std::string&)>& criterion,
    const std::function<std::optional<StatefulMetric>(const std::string&)>& stateful_metric,
    const std::function<RateSchedule(const std::string&)>& schedule) {
  keras::CustomCode code{guarded(takes)};
  code.add_layer = [add = guarded(add_layer)](Graph& graph, const std::string& record,
                                              const std::string& call, const LayerUse& use) {
    std::vector<PythonValue> inputs;
    inputs.reserve(use.inputs.size());
    for (const auto& [value, mask] : use.inputs) inputs.emplace_back(value, mask);
    const auto [outputs, weights, penalties, updates] =
        add(&graph, record, call, use.name, use.scope, use.trainable, inputs);
    keras::CustomCode::Layer layer{.weights = weights, .penalties = penalties};
    for (const auto& [value, mask] : outputs) layer.outputs.push_back({value, mask});
    for (const auto& [weight, left, right, scale] : updates)
      layer.low_rank_updates.push_back({weight, left, right, scale});
    return layer;
  };
  code.criterion = [make = guarded(criterion)](const std::string& record) {
    return user_criterion(guarded(make(record)));
  };
  code.stateful_metric = [make = guarded(stateful_metric)](const std::string& record) {
    const std::optional<StatefulMetric> metric = make(record);
    return metric ? std::optional(rule_of(*metric)) : std::nullopt;
  };
  code.schedule = [make = guarded(schedule)](const std::string& record) -> RateSchedule {
    return guarded(make(record));
  };
  return code;
}

ObjectState make_object_state(const std::function<std::string()>& save,
                              const std::function<void(const py::bytes&)>& load,
                              const std::function<void()>& gather, const Rewinder& rewinder) {
  return {guarded(save),
          [load = guarded(load)](const std::string& bytes) {
            const py::gil_scoped_acquire held;
            load(py::bytes(bytes));
          },
          guarded(gather), rewinder};
}

// `loss` and `optimizer` are names, in place of what the model was compiled with.
auto keras_trial(const std::string& path, const std::optional<std::string>& loss,
                 const std::optional<std::string>& optimizer, const Names& undecayed,
                 const std::optional<keras::CustomCode>& custom, const PythonBatch& batch) {
  ModelConfig config{.optimizer = optimizer, .undecayed = undecayed};
  if (loss) {
    config.losses = {*loss};
    config.loss_weights = {"1"};
  }
  config.metrics.emplace();
  const OpenModelFile file = open_model_file(path);
  const KerasTrial trial =
      run_keras_trial(file.source, config, custom ? &*custom : nullptr, batch_of(batch));
  return std::tuple(trial.loss, trial.gradients, trial.updated);
}

}  // namespace

const std::shared_ptr<UsedParameters>& used_parameters() {
  static const auto used = std::make_shared<UsedParameters>();
  return used;
}

decltype(UserMetric::measure) measuring(const PythonLoss& loss) {
  return [loss = guarded(loss)](const Tensors& outputs, const Tensors& labels) {
    const auto [value, count, parameters] = loss(outputs, labels);
    for (const auto& [id, tensor] : parameters) used_parameters()->ids.insert(id);
    return UserScore{value, count, parameters};
  };
}

Batch batch_of(const PythonBatch& batch) {
  const auto& [inputs, labels, weights] = batch;
  Batch checked{inputs, {labels, weights}};
  size_of(checked);
  return checked;
}

void bind_models(py::module_& module) {
  bind_graph(module);
  py::class_<UserModel>(module, "Model").def(py::init(&make_model));
  py::class_<UserOptimizer, std::shared_ptr<UserOptimizer>>(module, "Optimizer")
      .def(py::init(&make_optimizer));
  py::class_<Source>(module, "Source")
      .def_static("by_sample", by_sample)
      .def_static("by_batch", by_batch);
  py::class_<keras::CustomCode>(module, "CustomCode").def(py::init(&make_custom_code));
  py::class_<ObjectState>(module, "ObjectState").def(py::init(&make_object_state));
  module.def("keras_trial", keras_trial, Released());
}

}  // namespace abreast::engine::python
