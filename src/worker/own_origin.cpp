#include <ATen/ops/from_blob.h>

#include "base/text.h"
#include "graph/names.h"
#include "model/initializers.h"
#include "model/layers/batch_normalization.h"
#include "worker/checkpointing.h"
#include "worker/origin.h"
#include "worker/own_state.h"

namespace abreast {
namespace {

// Its archive stands for a model that was never compiled, so the options say it all.
class OwnOrigin final : public Origin {
 public:
  OwnOrigin(const Job& job, OwnModel given)
      : Origin({.name = given.name, .config = R"({"config": {}})", .version = "3.0.0"}), job_(job) {
    model = std::move(given);
    for (const std::string& list : job.overrides.frozen)
      freeze(select_layers("--freeze", list, model.architecture.layers));
    if (job.files.donor) match(*job.files.donor);
  }

  void load_weights(const ModelPart& part) const override {
    const Graph& graph = part.graph();
    for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
      const at::Tensor& value = part.store().value(id);
      if (!value.defined()) continue;
      part.worker().journal.enter(Phase::setting_up, "loading the weights");
      const std::optional<Parameter::Part>& piece = graph.parameters[id].part;
      const Parameter& whole = graph.parameters[piece ? piece->whole : id];
      if (donor_ && donor_->contains({whole.name, whole.shape})) {
        read_parameter(*donor_, whole.name, graph, id, {.tensor = value});
      } else if (piece || !model.initialize || !model.initialize(id, value)) {
        fill_from_host(value, [&](std::span<float> host) {
          initialize(whole, job_.seed, at::from_blob(host.data(), value.sizes()),
                     piece ? piece->columns.begin : 0);
        });
      }
    }
  }

  Saved save(const ModelPart& part, const Optimizer& /*optimizer*/,
             const keras::Compilation& /*compilation*/, int descriptor) const override {
    save_model(part, model, nullptr, descriptor);
    return {};
  }

  Saved save_for_callbacks(const ModelPart& part, const Optimizer& optimizer,
                           const keras::Compilation& /*compilation*/,
                           int descriptor) const override {
    save_model(part, model, optimizer.spec().own.get(), descriptor);
    return {};
  }

  void load_from_callbacks(const ModelPart& part, Optimizer& optimizer,
                           int descriptor) const override {
    const TensorFile file = TensorFile::open(descriptor, "a callback's weights");
    const Graph& graph = part.graph();
    for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
      const Parameter& parameter = graph.parameters[id];
      const at::Tensor& value = part.store().value(id);
      if (value.defined() && file.contains({parameter.name, parameter.shape}))
        read_parameter(file, parameter.name, graph, id, {.tensor = value});
    }
    if (optimizer.spec().own) OwnState::load(file, part, *optimizer.spec().own);
  }

 private:
  void freeze(const std::vector<std::string>& layers) {
    Graph& graph = model.architecture.graph;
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

  void match(const keras::ModelSource& file) {
    donor_ = TensorFile::open(file.weights, file.name);
    if (file.name.empty()) return;  // the program chose these, and says what it likes of them
    const std::vector<Parameter>& all = model.architecture.graph.parameters;
    std::vector<std::string> missing;
    for (const Parameter& parameter : all) {
      if (!donor_->contains({parameter.name, parameter.shape})) missing.push_back(parameter.name);
    }
    if (missing.size() == all.size()) {
      throw bad_input("{} has none of the weights of {}", file.name, model.name)
          .with_hint("they must be float32, under names such as " + list_some(missing, 3));
    }
    notes.push_back(fmt::format("{} of {} arrays come from {}", all.size() - missing.size(),
                                all.size(), file.name));
    if (!missing.empty())
      warnings.push_back(fmt::format("{} has nothing that fits {}", file.name, list_some(missing)));
  }

  const Job& job_;
  std::optional<TensorFile> donor_;
};

}  // namespace

std::unique_ptr<Origin> own_origin(const Job& job, OwnModel model) {
  return std::make_unique<OwnOrigin>(job, std::move(model));
}

}  // namespace abreast
