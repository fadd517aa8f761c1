// How Python describes models, data, losses and optimizers to a worker.

#include "models.h"

#include "model/elements.h"
#include "modules/sharing.h"
#include "program/custom_loop.h"
#include "worker/keras_trial.h"

namespace abreast::python {
namespace {

using Names = std::vector<std::string>;
using Ids = std::vector<int>;
using PythonFlow = std::pair<ValueId, std::optional<ValueId>>;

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
      .def("add_node", [](Graph& graph, const Names& layers, const std::string& recipe,
                          const decltype(OwnNode::bind)& bind, const decltype(OwnNode::run)& run,
                          const Ids& inputs, const Ids& parameters, const Tensors& example_inputs,
                          const Tensors& example_outputs, bool normalizes, bool is_stateful) {
        return add_own_node(
            graph, {layers, recipe, guarded(bind), guarded(run), false, inputs, parameters,
                    example_inputs, example_outputs, used_parameters(), normalizes, is_stateful});
      });
  module.def("are_probabilities", are_probabilities);
}

using Adopt = std::function<void(const Tensors& values, const Tensors& gradients)>;

OwnModel make_model(const std::string& name, const Graph& graph, const Names& layers,
                    const std::vector<std::pair<std::string, bool>>& outputs,
                    const std::vector<std::pair<std::string, std::string>>& placement,
                    const std::function<Graph()>& trace,
                    const std::function<void(ParameterId, const at::Tensor&)>& initialize,
                    const Adopt& adopt, const decltype(OwnModel::other_tensors)& other_tensors,
                    const std::function<void()>& run_gradient_hooks,
                    const std::function<std::string()>& settings) {
  OwnModel model{.name = name,
                 .trace = guarded(trace),
                 .other_tensors = guarded(other_tensors),
                 .run_gradient_hooks = guarded(run_gradient_hooks),
                 .settings = guarded(settings)};
  std::tie(model.architecture.graph, model.architecture.layers) = std::tie(graph, layers);
  for (const auto& [output, gives_logits] : outputs) {
    model.architecture.outputs.push_back(
        {output, output, {graph.outputs.at(model.gives_logits.size())}});
    model.gives_logits.push_back(gives_logits);
  }
  for (const auto& [layer, device] : placement) model.placement.push_back({layer, device});
  model.initialize = [fill = guarded(initialize)](ParameterId id, const at::Tensor& value) {
    fill(id, value.variable_data());
    return true;
  };
  model.adopt = [adopt = guarded(adopt),
                 count = std::ssize(graph.parameters)](const ParameterStore& store) {
    const auto own = [](const at::Tensor& view) {
      return view.defined() ? view.variable_data() : view;
    };
    Tensors values;
    Tensors gradients;
    for (ParameterId id = 0; id < count; ++id) {
      values.push_back(own(store.value(id)));
      gradients.push_back(own(store.gradient(id)));
    }
    adopt(values, gradients);
    *used_parameters() = {.store = &store, .count = static_cast<size_t>(count)};
  };
  return model;
}

std::shared_ptr<OwnOptimizer> make_optimizer(
    int state_copies, const std::function<void(double, const Ids& unused)>& step,
    const std::function<std::string(ParameterId)>& save,
    const std::function<void(ParameterId, const py::bytes&)>& load) {
  const auto optimizer = std::make_shared<OwnOptimizer>(
      OwnOptimizer{.state_copies = state_copies, .save = guarded(save)});
  optimizer->step = [step = guarded(step)](double rate) {
    step(rate, unused_parameters(ProgramWorker::join()->worker(), *used_parameters()));
  };
  optimizer->load = [load = guarded(load)](ParameterId id, const std::string& bytes) {
    const py::gil_scoped_acquire held;
    load(id, py::bytes(bytes));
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
    return portion_of(fetch(request.samples, seeds));
  };
  return source;
}

Source by_batch(int64_t batches, const std::function<PythonBatch(int64_t, int64_t)>& batch) {
  Source source{.batches = batches};
  source.batch = [batch = guarded(batch), checked = std::make_shared<int64_t>(-1)](int64_t epoch,
                                                                                   int64_t index) {
    Portion portion = portion_of(batch(epoch, index));
    // Once in an epoch is enough to find a shuffle that each worker has seeded for itself.
    if (std::exchange(*checked, epoch) != epoch)
      ProgramWorker::join()->roll_call(ProgramWorker::Errand::step, {},
                                       fingerprint(portion.inputs.front()));
    return portion;
  };
  return source;
}

using AddedLayer =
    std::tuple<std::vector<PythonFlow>, std::vector<std::pair<ParameterId, std::string>>, Ids>;
using AddLayer = std::function<AddedLayer(
    Graph*, const std::string& record, const std::string& call, const std::string& name,
    const std::string& scope, bool trainable, const std::vector<PythonFlow>&)>;
using Values = std::function<at::Tensor(const at::Tensor& labels, const at::Tensor& output)>;

keras::CustomCode make_custom_code(const std::function<bool(const std::string&)>& takes,
                                   const AddLayer& add_layer,
                                   const std::function<Values(const std::string&)>& criterion) {
  keras::CustomCode code{guarded(takes)};
  code.add_layer = [add = guarded(add_layer)](Graph& graph, const std::string& record,
                                              const std::string& call, const LayerUse& use) {
    std::vector<PythonFlow> inputs;
    inputs.reserve(use.inputs.size());
    for (const auto& [value, mask] : use.inputs) inputs.emplace_back(value, mask);
    const auto [outputs, weights, penalties] =
        add(&graph, record, call, use.name, use.scope, use.trainable, inputs);
    keras::CustomCode::Layer layer{.weights = weights, .penalties = penalties};
    for (const auto& [value, mask] : outputs) layer.outputs.push_back({value, mask});
    return layer;
  };
  code.criterion = [make = guarded(criterion)](const std::string& record) {
    return Criterion{Labels::own, [values = guarded(make(record))](const Estimate& estimate,
                                                                   const at::Tensor& labels) {
                       return values(labels, estimate.output());
                     }};
  };
  return code;
}

ObjectState make_object_state(const std::function<std::string()>& save,
                              const std::function<void(const py::bytes&)>& load) {
  return {guarded(save), [load = guarded(load)](const std::string& bytes) {
            const py::gil_scoped_acquire held;
            load(py::bytes(bytes));
          }};
}

// `loss` and `optimizer` are names, in place of what the model was compiled with.
auto keras_trial(const std::string& path, const std::optional<std::string>& loss,
                 const std::optional<std::string>& optimizer, const Names& undecayed,
                 const std::optional<keras::CustomCode>& custom, const PythonBatch& batch) {
  keras::Overrides overrides{.optimizer = optimizer, .undecayed = undecayed};
  if (loss) {
    overrides.losses = {*loss};
    overrides.loss_weights = {"1"};
  }
  overrides.metrics.emplace();
  const keras::ArchiveFile file = keras::unpack_archive(path);
  const KerasTrial trial =
      run_keras_trial(file.source, overrides, custom ? &*custom : nullptr, portion_of(batch));
  return std::tuple(trial.loss, trial.gradients, trial.updated);
}

}  // namespace

const std::shared_ptr<UsedParameters>& used_parameters() {
  static const auto used = std::make_shared<UsedParameters>();
  return used;
}

decltype(OwnScore::measure) measuring(const PythonLoss& loss) {
  return [loss = guarded(loss)](const Tensors& outputs, const Tensors& labels) {
    const SharingScope scope({});
    const auto [value, count, is_sum] = loss(outputs, labels);
    return count.defined() ? Measured{value, count}
                           : measure_loss(value, outputs.front().size(0), is_sum);
  };
}

Portion portion_of(const PythonBatch& batch) {
  const auto& [inputs, labels, weights] = batch;
  Portion portion{inputs, {labels, weights}};
  size_of(portion);
  return portion;
}

void bind_models(py::module_& module) {
  bind_graph(module);
  py::class_<OwnModel>(module, "Model").def(py::init(&make_model));
  py::class_<OwnOptimizer, std::shared_ptr<OwnOptimizer>>(module, "Optimizer")
      .def(py::init(&make_optimizer));
  py::class_<Source>(module, "Source")
      .def_static("by_sample", by_sample)
      .def_static("by_batch", by_batch);
  py::class_<keras::CustomCode>(module, "CustomCode").def(py::init(&make_custom_code));
  py::class_<ObjectState>(module, "ObjectState").def(py::init(&make_object_state));
  module.def("keras_trial", keras_trial, Released());
  module.def(
      "normalize_as_keras",
      [](const at::Tensor& x, const at::Tensor& gamma, const at::Tensor& beta,
         const at::Tensor& mean, const at::Tensor& variance, double momentum, double epsilon) {
        return normalize_batch(
            x, {gamma, beta, mean, variance, momentum, epsilon, /*averages_unbiased=*/false});
      },
      Released());
}

}  // namespace abreast::python
