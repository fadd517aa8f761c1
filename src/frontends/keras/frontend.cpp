#include "frontends/keras/frontend.h"

#include <nlohmann/json.hpp>

#include "core/graph/names.h"
#include "frontends/keras/compilation.h"
#include "frontends/keras/config.h"
#include "frontends/keras/dialects.h"
#include "frontends/keras/transfer.h"
#include "frontends/keras/weights.h"

namespace abreast::engine::keras {
namespace {

class KerasModel final : public ModelSerializer {
 public:
  explicit KerasModel(const Job& job) : job_(job), archive_(job.files.model) {}

  // Returns all of the spec but its serializer, which is this object.
  ModelSpec read(const JobData& data, const CustomCode* custom) {
    if (!archive_.config) {
      throw bad_input("{} holds weights, but no model", archive_.name)
          .with_hint("give it with --weights, beside a model");
    }
    const Reading reading{archive_.name, data.inputs(), archive_.is_from_keras_2(), is_legacy(),
                          custom};
    ModelSpec spec{.name = archive_.name};
    architecture_ = as_stored_ = read_architecture(config_ = *archive_.config, reading);
    if (as_stored_.graph.nodes.empty()) throw bad_input("{} has no layers", archive_.name);
    find_first_weights(spec);
    for (const std::string& list : job_.model.frozen)
      freeze(config_, select_layers("--freeze", list, as_stored_.layers));
    if (!job_.model.frozen.empty()) architecture_ = read_architecture(config_, reading);
    architecture_.apply_options(job_.model);
    spec.architecture = static_cast<const Architecture&>(architecture_);
    if (job_.task == Task::predict) return spec;

    compilation_.emplace(archive_, architecture_.outputs, job_.model, custom, data.total_steps());
    spec.heads = compilation_->heads();
    if (job_.trains()) prepare_training(spec);
    return spec;
  }

  void load_weights(const ModelPart& part) const override {
    keras::load_weights(sources_, state_of(part), job_.training.seed);
  }

  void load_optimizer(const ModelPart& part, Optimizer& optimizer) const override {
    load_optimizer_state(stored_state_, state_of(part), optimizer);
  }

  Saved save(const ModelPart& part, const Optimizer& optimizer, int descriptor) const override {
    const Json config = trained_config(optimizer.spec());
    save_weights(state_of(part), optimizer, job_.model.save_format, config, part.gatherer(),
                 descriptor);
    return {.config = to_line(config)};
  }

  void save_states(const ModelPart& part, int descriptor) const override {
    keras::save_states(state_of(part), part.gatherer(), descriptor);
  }

  void load_from_callbacks(const ModelPart& part, Optimizer& optimizer,
                           int descriptor) const override {
    ModelFile file = job_.files.model;
    file.weights = descriptor;
    const Archive changed(file);
    keras::load_weights(find_weights(changed, as_stored_), state_of(part), job_.training.seed);
    if (std::ranges::count(changed.top_groups, "optimizer") == 0) return;
    load_optimizer_state(find_optimizer_state(changed, as_stored_, optimizer.spec()),
                         state_of(part), optimizer);
  }

  void amend_optimizer(Optimizer& optimizer, const std::string& options) override {
    compilation_->amend_optimizer(options);
    optimizer.amend(compilation_->optimizer_spec());
  }

 private:
  bool is_legacy() const { return job_.model.save_format == SaveFormat::h5; }

  ModelState state_of(const ModelPart& part) const {
    return {architecture_, part.graph(), part.store(), part.worker().heartbeat};
  }

  void find_first_weights(ModelSpec& spec) {
    sources_ = find_weights(archive_, as_stored_);
    if (job_.files.pretrained) {
      Transfer transfer = match_weights(Archive(*job_.files.pretrained), as_stored_);
      transfer.sources.merge(sources_);
      sources_ = std::move(transfer.sources);
      spec.notes.push_back(transfer.summary);
      spec.warnings = transfer.warnings;
    }
    for (ParameterId id = 0; id < std::ssize(as_stored_.graph.parameters); ++id) {
      const Parameter& parameter = as_stored_.graph.parameters[id];
      if (sources_.contains(id) ||
          parameter.initializer.distribution != Initializer::Distribution::unknown)
        continue;
      throw bad_input("{} has no values for {}, and its initializer is not supported",
                      archive_.name, parameter.name);
    }
    if (sources_.empty() && !job_.trains() && !as_stored_.weights.empty()) {
      spec.warnings.push_back(archive_.name + " holds no weights, so these are untrained ones");
    }
  }

  void prepare_training(ModelSpec& spec) {
    spec.optimizer = compilation_->optimizer_spec();
    if (compilation_->keeps_optimizer() && !job_.files.pretrained) {
      stored_state_ = find_optimizer_state(archive_, as_stored_, *spec.optimizer);
      if (!stored_state_.warning.empty()) spec.warnings.push_back(stored_state_.warning);
    }
    if (is_legacy() && !fits_legacy_file(*spec.optimizer))
      throw bad_input("--save-format h5 cannot hold the state of this {}",
                      spec.optimizer->class_name);
    if (is_legacy()) downgrade_model(config_);  // which throws if it could not be saved that way
    if (has_old_hard_sigmoid(config_)) {
      spec.warnings.push_back(fmt::format(
          "{} has the hard_sigmoid of Keras 2, which is not that of Keras 3; {}", archive_.name,
          is_legacy() ? "the saved model is right in tf-keras, but would not be in Keras 3"
                      : "it is saved as a Rescaling and a ReLU, which keep its meaning"));
    }
  }

  Json trained_config(const OptimizerSpec& spec) const {
    Json config = config_;
    config["compile_config"] = compilation_->arguments(spec, job_.model.save_format);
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
  Archive archive_;
  Json config_;  // these two have --freeze applied
  StoredArchitecture architecture_;
  StoredArchitecture as_stored_;  // before that, which decides the order of things in the file
  std::optional<Compilation> compilation_;
  WeightSources sources_;
  StoredState stored_state_;
};

}  // namespace

FrontEnd front_end(const CustomCode* custom, ObjectState objects) {
  return [custom, objects = std::move(objects)](const Job& job, const JobData& data) {
    try {
      auto model = std::make_unique<KerasModel>(job);
      ModelSpec spec = model->read(data, custom);
      spec.serializer = std::move(model);
      spec.hooks.objects = objects;
      return spec;
    } catch (const Json::exception& error) {
      throw bad_input("{} does not describe a Keras model: {}", job.files.model.name,
                      json_problem(error.what()));
    }
  };
}

}  // namespace abreast::engine::keras
