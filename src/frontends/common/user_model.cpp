#include "frontends/common/user_model.h"

#include <ATen/ops/from_blob.h>

#include "base/text.h"
#include "core/graph/names.h"
#include "train/checkpoint/checkpoint.h"
#include "train/checkpoint/user_optimizer_state.h"
#include "train/data/conform.h"
#include "train/layers/batch_normalization.h"
#include "train/layers/initializers.h"
#include "train/model/output_options.h"
#include "train/optim/optimizer_options.h"

namespace abreast::engine {
namespace {

void freeze_layers(Graph& graph, const std::vector<std::string>& layers) {
  for (Node& node : graph.nodes) {
    if (std::ranges::find_first_of(node.layers, layers) != node.layers.end())
      freeze_statistics(graph, node);
  }
  for (Parameter& parameter : graph.parameters) {
    const std::string layer = parameter.name.substr(0, parameter.name.find_last_of("./"));
    const std::string wrapper = parameter.name.substr(0, parameter.name.find('/'));
    if (parameter.role == Parameter::Role::trainable &&
        std::ranges::count(layers, layer) + std::ranges::count(layers, wrapper) > 0)
      parameter.role = Parameter::Role::frozen;
  }
}

class SafetensorsSerializer final : public ModelSerializer {
 public:
  SafetensorsSerializer(UserModel model, uint64_t seed) : model_(std::move(model)), seed_(seed) {}

  void match_pretrained(const ModelFile& file, ModelSpec& spec) {
    pretrained_ = TensorFile::open(file.weights, file.name);
    if (file.name.empty()) return;  // the program chose these, and says what it likes of them
    const std::vector<Parameter>& all = spec.architecture.graph.parameters;
    std::vector<std::string> missing;
    for (const Parameter& parameter : all) {
      if (!pretrained_->contains(file_entry(parameter))) missing.push_back(parameter.name);
    }
    if (missing.size() == all.size()) {
      throw bad_input("{} has none of the weights of {}", file.name, spec.name)
          .with_hint("they must have the model's types, and names such as " +
                     list_some(missing, 3));
    }
    spec.notes.push_back(fmt::format("{} of {} arrays come from {}", all.size() - missing.size(),
                                     all.size(), file.name));
    if (!missing.empty())
      spec.warnings.push_back(
          fmt::format("{} has nothing that fits {}", file.name, list_some(missing)));
  }

  void load_weights(const ModelPart& part) const override {
    const Graph& graph = part.graph();
    for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
      const at::Tensor& value = part.store().value(id);
      if (!value.defined()) continue;
      part.worker().heartbeat.enter(Phase::setting_up, "loading the weights");
      const std::optional<Parameter::Part>& piece = graph.parameters[id].part;
      const Parameter& whole = graph.parameters[piece ? piece->whole : id];
      if (pretrained_ && pretrained_->contains(file_entry(whole))) {
        read_parameter(*pretrained_, whole.name, graph, id, part.store().own_run(id));
      } else if (piece || !model_.initialize || !model_.initialize(id, value)) {
        fill_from_host(value, [&](std::span<float> host) {
          initialize(whole, seed_, at::from_blob(host.data(), value.sizes()),
                     piece ? piece->columns.begin : 0);
        });
      }
    }
  }

  Saved save(const ModelPart& part, const Optimizer& /*optimizer*/, int descriptor) const override {
    save_model(part, other_tensors(), model_.metadata, nullptr, descriptor);
    return {};
  }

  Saved save_for_callbacks(const ModelPart& part, const Optimizer& optimizer,
                           int descriptor) const override {
    save_model(part, other_tensors(), model_.metadata, optimizer.spec().user.get(), descriptor);
    return {};
  }

  void load_from_callbacks(const ModelPart& part, Optimizer& optimizer,
                           int descriptor) const override {
    const SharedFile shared{"a callback's weights", descriptor};
    const TensorFile file = TensorFile::open(descriptor, shared.name);
    const Graph& graph = part.graph();
    for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
      const Parameter& parameter = graph.parameters[id];
      const StateRun own = part.store().own_run(id);
      if (own.tensor.defined() && file.contains(file_entry(parameter)))
        read_parameter(file, parameter.name, graph, id, own);
    }
    if (optimizer.spec().user) UserOptimizerState::load(shared, part, *optimizer.spec().user);
  }

 private:
  std::map<std::string, at::Tensor> other_tensors() const {
    return model_.other_tensors ? model_.other_tensors() : std::map<std::string, at::Tensor>();
  }

  UserModel model_;
  uint64_t seed_;
  std::optional<TensorFile> pretrained_;
};

std::vector<HeadSpec> heads_for(const ModelConfig& config, const ModelSpec& spec) {
  std::vector<ModelOutput> outputs = spec.architecture.outputs;
  if (!spec.user_metrics.empty()) {
    if (!config.losses.empty() || !config.loss_weights.empty())
      throw bad_input("--loss and --loss-weights do not go with a loss that is a function");
    if (outputs.size() > 1) outputs.resize(1);  // metrics that have names go by the first output
    return heads_from_options(config, outputs);
  }
  std::vector<HeadSpec> heads = heads_from_options(config, outputs);
  if (std::ranges::none_of(heads, [](const HeadSpec& head) { return head.loss.has_value(); }))
    throw bad_input("{} has no loss", spec.name).with_hint("name one with --loss");
  return heads;
}

}  // namespace

ModelSpec make_model_spec(const Job& job, UserModel model, const UserTraining& training,
                          int64_t total_steps) {
  ModelSpec spec{.name = model.name,
                 .architecture = std::exchange(model.architecture, {}),
                 .placement = model.placement,
                 .hooks = model.hooks};
  Architecture& architecture = spec.architecture;
  name_inputs(job.files.data, architecture);
  for (const std::string& list : job.model.frozen)
    freeze_layers(architecture.graph, select_layers("--freeze", list, architecture.layers));
  architecture.apply_precision(job.model);
  if (job.task != Task::predict) {
    spec.user_metrics = training.metrics;
    spec.heads = heads_for(job.model, spec);
  }
  if (job.trains()) {
    spec.optimizer = choose_optimizer(job.model, training.optimizer, total_steps);
    spec.optimizer->run_gradient_hooks = model.run_gradient_hooks;
  }
  auto serializer = std::make_unique<SafetensorsSerializer>(std::move(model), job.training.seed);
  if (job.files.pretrained) serializer->match_pretrained(*job.files.pretrained, spec);
  spec.serializer = std::move(serializer);
  return spec;
}

FrontEnd user_front_end(std::function<UserModel(const Tensors& inputs)> build,
                        UserTraining training) {
  return [build = std::move(build), training = std::move(training)](const Job& job,
                                                                    const JobData& data) {
    return make_model_spec(job, build(data.example().inputs), training, data.total_steps());
  };
}

}  // namespace abreast::engine
