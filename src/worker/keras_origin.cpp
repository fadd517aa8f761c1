#include <nlohmann/json.hpp>

#include "graph/names.h"
#include "keras/config.h"
#include "keras/dialects.h"
#include "keras/transfer.h"
#include "keras/weights.h"
#include "worker/origin.h"

namespace abreast {
namespace {

class KerasOrigin final : public Origin {
 public:
  KerasOrigin(const Job& job, const std::vector<keras::InputData>& data,
              const keras::CustomCode* custom)
      : Origin(job.files.model), job_(job) {
    if (!archive.config) {
      throw bad_input("{} holds weights, but no model", archive.name)
          .with_hint("give it with --weights, beside a model");
    }
    const keras::Reading reading{archive.name, data, archive.is_from_keras_2(), is_legacy(),
                                 custom};
    model.name = archive.name;
    model.architecture = as_stored_ = keras::read_architecture(config_ = *archive.config, reading);
    if (as_stored_.graph.nodes.empty()) throw bad_input("{} has no layers", archive.name);
    find_weights();
    for (const std::string& list : job.overrides.frozen)
      keras::freeze(config_, select_layers("--freeze", list, as_stored_.layers));
    if (!job.overrides.frozen.empty())
      model.architecture = keras::read_architecture(config_, reading);
  }

  void check_training(const keras::Compilation& compilation, const OptimizerSpec& spec) override {
    if (compilation.keeps_optimizer() && !job_.files.donor) {
      stored_state_ = keras::find_optimizer_state(archive, as_stored_, spec);
      if (!stored_state_.warning.empty()) warnings.push_back(stored_state_.warning);
    }
    if (is_legacy()) keras::downgrade_model(config_);  // which throws if it cannot
    if (keras::has_old_hard_sigmoid(config_)) {
      warnings.push_back(fmt::format(
          "{} has the hard_sigmoid of Keras 2, which is not that of Keras 3; {}", archive.name,
          is_legacy() ? "the saved model is right in tf-keras, but would not be in Keras 3"
                      : "it is saved as a Rescaling and a ReLU, which keep its meaning"));
    }
  }

  void load_weights(const ModelPart& part) const override {
    keras::load_weights(sources_, state_of(part), job_.seed);
  }

  void load_optimizer(const ModelPart& part, Optimizer& optimizer) const override {
    keras::load_optimizer_state(stored_state_, state_of(part), optimizer);
  }

  Saved save(const ModelPart& part, const Optimizer& optimizer,
             const keras::Compilation& compilation, int descriptor) const override {
    const Json config = trained_config(compilation, optimizer.spec());
    keras::save_weights(state_of(part), optimizer, job_.save_format, config, part.gatherer(),
                        descriptor);
    return {.config = to_line(config)};
  }

  void load_from_callbacks(const ModelPart& part, Optimizer& optimizer,
                           int descriptor) const override {
    keras::ModelSource source = job_.files.model;
    source.weights = descriptor;
    const keras::Archive changed(source);
    keras::load_weights(keras::find_weights(changed, as_stored_), state_of(part), job_.seed);
    if (std::ranges::count(changed.top_groups, "optimizer") == 0) return;
    keras::load_optimizer_state(keras::find_optimizer_state(changed, as_stored_, optimizer.spec()),
                                state_of(part), optimizer);
  }

 private:
  bool is_legacy() const { return job_.save_format == keras::SaveFormat::h5; }

  keras::ModelState state_of(const ModelPart& part) const {
    return {model.architecture, part.graph(), part.store(), part.worker().journal};
  }

  void find_weights() {
    sources_ = keras::find_weights(archive, as_stored_);
    if (job_.files.donor) {
      keras::Transfer transfer =
          keras::match_weights(keras::Archive(*job_.files.donor), as_stored_);
      transfer.sources.merge(sources_);
      sources_ = std::move(transfer.sources);
      notes.push_back(transfer.summary);
      warnings = transfer.warnings;
    }
    for (ParameterId id = 0; id < std::ssize(as_stored_.graph.parameters); ++id) {
      const Parameter& parameter = as_stored_.graph.parameters[id];
      if (sources_.contains(id) ||
          parameter.initializer.distribution != Initializer::Distribution::unknown)
        continue;
      throw bad_input("{} has no values for {}, and its initializer is not supported", archive.name,
                      parameter.name);
    }
    const bool trains = job_.task == Task::train || job_.task == Task::plan;
    if (sources_.empty() && !trains && !as_stored_.weights.empty()) {
      warnings.push_back(archive.name + " holds no weights, so these are untrained ones");
    }
  }

  Json trained_config(const keras::Compilation& compilation, const OptimizerSpec& spec) const {
    Json config = config_;
    config["compile_config"] = compilation.arguments(spec, job_.save_format);
    // Without an input, Keras would not build the model, and so could not load its weights.
    if (Json& inside = config["config"];
        config["class_name"] == "Sequential" && inside["layers"][0]["class_name"] != "InputLayer") {
      const Graph& graph = as_stored_.graph;
      Json shape = batched(0, graph.values[graph.inputs.front()]);
      shape[0] = nullptr;
      inside["build_input_shape"] =
          inside.value("build_input_shape", Json()).is_null() ? shape : inside["build_input_shape"];
    }
    return config;
  }

  const Job& job_;
  Json config_;                    // with --freeze applied
  keras::Architecture as_stored_;  // before that, which decides the order of things in the file
  keras::WeightSources sources_;
  keras::StoredState stored_state_;
};

}  // namespace

std::unique_ptr<Origin> keras_origin(const Job& job, const std::vector<keras::InputData>& data,
                                     const keras::CustomCode* custom) {
  return std::make_unique<KerasOrigin>(job, data, custom);
}

}  // namespace abreast
