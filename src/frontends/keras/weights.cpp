#include "frontends/keras/weights.h"

#include <ATen/ops/from_blob.h>

#include <nlohmann/json.hpp>

#include "frontends/keras/config.h"
#include "frontends/keras/dialects.h"
#include "train/layers/initializers.h"
#include "train/layers/low_rank.h"

namespace abreast::engine::keras {
namespace {

Selection select(const Graph& graph, ParameterId id, Range elements) {
  const Parameter& parameter = graph.parameters[id];
  return {.shape = parameter.shape,
          .first_column = parameter.part ? parameter.part->columns.begin : 0,
          .elements = elements};
}

void read(const StoredArray& array, const Selection& selection, const at::Tensor& tensor) {
  fill_from_host(
      tensor, [&](std::span<float> host) { array.file->read(array.path, selection, host.data()); });
}

class Saver {
 public:
  // `optimizer` is null if only the states are saved.
  Saver(const ModelState& model, const Optimizer* optimizer, StateGatherer gatherer, int descriptor)
      : model_(model), optimizer_(optimizer), gatherer_(std::move(gatherer)) {
    if (gatherer_.is_receiver()) file_.emplace(descriptor);
  }

  void save_states() {
    for (const DeclaredWeight& weight : model_.architecture.weights) {
      if (model_.graph.parameters[weight.parameter].is_carried) save_declared(weight);
    }
    if (file_) file_->finish();
  }

  void save_keras_3(const Json& config) {
    if (file_) file_->add_group("vars");
    for (const DeclaredWeight& weight : model_.architecture.weights) save_declared(weight);
    // A scaler has four variables of its own, and then a second copy of the inner optimizer's.
    const bool has_scaler = config["compile_config"]["optimizer"]["class_name"] == kScaler;
    if (has_scaler && file_) {
      file_->add_number("optimizer/vars/0", int64_t{0});
      file_->add_number("optimizer/vars/1", 0.0F);
      file_->add_number("optimizer/vars/2", optimizer_->loss_scale.good_steps);
      file_->add_number("optimizer/vars/3", static_cast<float>(optimizer_->loss_scale.factor));
    }
    save_optimizer("optimizer/vars", has_scaler ? 4 : 0);
    if (has_scaler) save_optimizer("optimizer/inner_optimizer/vars", 0);
    if (file_) file_->finish();
  }

  void save_legacy(const Json& config) {
    std::vector<std::string> layers;
    for (const std::vector<DeclaredWeight>& weights : in_legacy_order(model_.architecture)) {
      layers.push_back(name_of(config["config"]["layers"][weights.front().place.front()]));
      const std::string group = "model_weights/" + layers.back();
      std::vector<std::string> names;
      for (const DeclaredWeight& weight : weights) {
        names.push_back(model_.graph.parameters[weight.parameter].name + ":0");
        save_weight(group + '/' + names.back(), weight.parameter);
      }
      if (file_) file_->add_texts(group, "weight_names", names);
    }
    for (const DeclaredWeight& weight : model_.architecture.weights) {
      if (!weight.is_saved_by_keras) save_declared(weight);
    }
    save_legacy_optimizer();
    if (!file_) return;
    file_->add_texts("model_weights", "layer_names", layers);
    file_->add_text("/", "model_config", to_line(downgrade_model(config)));
    file_->add_text("/", "training_config",
                    to_line(downgrade_compilation(config["compile_config"])));
    for (const char* group : {"/", "model_weights"}) {
      file_->add_text(group, "keras_version", "2.15.0");
      file_->add_text(group, "backend", "tensorflow");
    }
    file_->finish();
  }

 private:
  std::vector<Slot> slots() const {
    return slots_in_order(model_.architecture, optimizer_->spec(), false);
  }

  void save_optimizer(const char* group, int next) {
    const auto variable = [&] { return fmt::format("{}/{}", group, next++); };
    const OptimizerSpec& spec = optimizer_->spec();
    if (file_) file_->add_number(variable(), optimizer_->iterations());
    if (file_ && !spec.schedule)
      file_->add_number(variable(), static_cast<float>(spec.learning_rate));
    for (const Slot& slot : slots()) save_slot(variable(), slot);
    if (!file_ || !spec.rule) return;
    if (const std::optional<float> number =
            spec.rule->stored_number(optimizer_->iterations() / spec.accumulated_steps))
      file_->add_number(variable(), *number);
  }

  void save_legacy_optimizer() {
    std::vector<std::string> names;
    const auto variable = [&] {
      return "optimizer_weights/" + names.emplace_back(std::to_string(names.size()));
    };
    if (file_) file_->add_number(variable(), optimizer_->iterations());
    for (const Slot& slot : slots()) save_slot(variable(), slot);
    if (!file_) return;
    // There, SGD has its velocities even without momentum. An array that is never written reads as
    // zeros.
    for (const DeclaredWeight& weight : model_.architecture.weights) {
      const Parameter& parameter = model_.graph.parameters[weight.parameter];
      if (optimizer_->spec().slot_count() == 0 && parameter.role == Parameter::Role::trainable) {
        file_->add_array(variable(), parameter.shape);
      }
    }
    file_->add_texts("optimizer_weights", "weight_names", names);
  }

  void save(const std::string& path, ParameterId whole, const StateGatherer::Runs& runs) {
    if (file_) file_->add_array(path, model_.graph.parameters[whole].shape);
    gatherer_.gather(whole, runs,
                     [&](ParameterId id, Range elements, std::span<const float> values) {
                       file_->write(path, select(model_.graph, id, elements), values.data());
                     });
  }
  StateGatherer::Runs weight_runs() const {
    return [this](ParameterId id) { return model_.store.runs(id); };
  }
  void save_weight(const std::string& path, ParameterId whole) { save(path, whole, weight_runs()); }

  // Keras stores a weight with its low-rank update added in.
  void save_declared(const DeclaredWeight& weight) {
    const std::string path = path_in_file(weight);
    const std::vector<LowRankUpdate>& updates = model_.architecture.low_rank_updates;
    const auto update = std::ranges::find(updates, weight.parameter, &LowRankUpdate::weight);
    const bool is_plain = weight.is_saved_by_keras && update == updates.end();
    save_weight(is_plain ? path : std::string(kLast) + path, weight.parameter);
    if (update == updates.end()) return;
    const at::Tensor whole = gathered(update->weight, weight_runs());
    const at::Tensor left = gathered(update->left, weight_runs());
    const at::Tensor right = gathered(update->right, weight_runs());
    if (file_) write(path, add_low_rank_update(whole, left, right, update->scale));
  }

  void save_slot(const std::string& path, const Slot& slot) {
    const auto runs = [&](ParameterId id) { return optimizer_->runs(slot.index, id); };
    if (!slot.mean_axis) {
      save(path, slot.parameter, runs);
    } else if (slot.stored_shape(model_.graph).empty()) {
      if (file_) file_->add_number(path, int64_t{0});
    } else if (const at::Tensor whole = gathered(slot.parameter, runs); file_) {
      write(path, whole.mean(*slot.mean_axis));
    }
  }

  // Of a parameter that is not split. It lies outside the device's budget, on the receiver alone.
  at::Tensor gathered(ParameterId id, const StateGatherer::Runs& runs) {
    const Shape& shape = model_.graph.parameters[id].shape;
    const auto all = std::make_shared<std::vector<float>>(file_ ? element_count(shape) : 0);
    gatherer_.gather(id, runs, [&](ParameterId, Range elements, std::span<const float> values) {
      std::ranges::copy(values, all->begin() + elements.begin);
    });
    return file_ ? at::from_blob(all->data(), shape, [all](void*) {}) : at::Tensor();
  }
  void write(const std::string& path, const at::Tensor& values) {
    const Shape shape = values.sizes().vec();
    file_->add_array(path, shape);
    file_->write(path, {shape, 0, {0, values.numel()}}, values.const_data_ptr<float>());
  }

  const ModelState& model_;
  const Optimizer* optimizer_;
  StateGatherer gatherer_;
  std::optional<Hdf5Writer> file_;
};

}  // namespace

void load_weights(const WeightSources& sources, const ModelState& model, uint64_t seed) {
  for (const DeclaredWeight& weight : model.architecture.weights) {
    for (const ParameterId id : model.graph.parts_of(weight.parameter)) {
      const at::Tensor& value = model.store.value(id);
      if (!value.defined()) continue;
      model.heartbeat.enter(Phase::setting_up, "loading the weights");
      const Selection selection = select(model.graph, id, {0, value.numel()});
      if (const auto source = sources.find(weight.parameter); source != sources.end()) {
        read(source->second, selection, value);
        continue;
      }
      fill_from_host(value, [&](std::span<float> host) {
        initialize(model.graph.parameters[weight.parameter], seed,
                   at::from_blob(host.data(), value.sizes()), selection.first_column);
      });
    }
  }
}

void load_optimizer_state(const StoredState& state, const ModelState& model, Optimizer& optimizer) {
  optimizer.set_iterations(state.iterations);
  if (state.loss_scale) optimizer.loss_scale = *state.loss_scale;
  for (const auto& [slot, array] : state.slots) {
    if (model.graph.parameters[slot.parameter].role != Parameter::Role::trainable) continue;
    for (const ParameterId id : model.graph.parts_of(slot.parameter)) {
      const StateRun run = optimizer.own_run(slot.index, id);
      if (!run.tensor.defined()) continue;
      model.heartbeat.tick();
      read(array, select(model.graph, id, run.elements), run.tensor);
    }
  }
}

void save_weights(const ModelState& model, const Optimizer& optimizer, SaveFormat format,
                  const Json& config, StateGatherer gatherer, int descriptor) {
  Saver saver(model, &optimizer, std::move(gatherer), descriptor);
  format == SaveFormat::h5 ? saver.save_legacy(config) : saver.save_keras_3(config);
}

void save_states(const ModelState& model, StateGatherer gatherer, int descriptor) {
  Saver(model, nullptr, std::move(gatherer), descriptor).save_states();
}

}  // namespace abreast::engine::keras
