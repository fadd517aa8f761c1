#include <map>
#include <nlohmann/json.hpp>

#include "core/graph/settings.h"
#include "frontends/keras/config.h"
#include "frontends/keras/dialects.h"

namespace abreast::engine::keras {
namespace {

Json object(std::string_view module, std::string_view class_name, Json config) {
  return {{"module", module},
          {"class_name", class_name},
          {"config", std::move(config)},
          {"registered_name", nullptr}};
}

void erase(Json& config, std::initializer_list<const char*> keys) {
  for (const char* key : keys) config.erase(key);
}

// Tuples and arrays become lists.
void unwrap_all(Json& value) {
  if (&unwrapped(value) != &value) value = Json(unwrapped(value));
  if (value.is_structured()) std::ranges::for_each(value, unwrap_all);
}

// Gives one of Keras' own objects the module that Keras 3 has it in. Returns false for a user's.
bool move_to(Json& serialised, std::string_view module) {
  if (!serialised.is_object() || !serialised.contains("class_name")) return false;
  const std::string from = text_field(serialised, "module");
  const bool is_tensorflows = from.starts_with("tf_keras") || from.starts_with("tensorflow");
  if (is_custom(serialised) && !is_tensorflows) return false;
  if (serialised["class_name"] == "function") {
    serialised = Json(serialised.at("config"));
    return false;
  }
  serialised["module"] = module;
  serialised["registered_name"] = nullptr;
  serialised.erase("build_config");
  Json& config = serialised["config"];
  if (config.is_null()) config = Json::object();
  // Keras 3 lacks many an option that Keras 2 left empty. For these, empty is not the default.
  const std::array kept{"merge_mode", "axis", "activation", "recurrent_activation", "reduction"};
  for (auto entry = config.begin(); config.is_object() && entry != config.end();) {
    entry = entry->is_null() && std::ranges::count(kept, entry.key()) == 0 ? config.erase(entry)
                                                                           : std::next(entry);
  }
  return true;
}

// Keras 3 allows no slash in a name.
std::string safe_name(std::string name) {
  std::ranges::replace(name, '/', '_');
  return name;
}

class Upgrader {
 public:
  explicit Upgrader(bool is_from_keras_2) : is_from_keras_2_(is_from_keras_2) {}

  void layer(Json& layer) const {
    if (layer.at("class_name") == "Model") layer["class_name"] = "Functional";
    if (layer.at("config").is_array())
      layer["config"] = {{"name", "sequential"}, {"layers", Json(layer["config"])}};
    const bool is_bare = !is_from_keras_2_ && !is_model(layer) &&
                         layer["class_name"] != "InputLayer" &&
                         !layer["config"].contains("trainable");
    if (!move_to(layer, is_bare ? "keras.src.ops.numpy" : "keras.layers")) return;
    Json& config = layer["config"];
    if (config.contains("name")) config["name"] = safe_name(config["name"]);
    if (layer.contains("name")) layer["name"] = safe_name(layer["name"]);
    if (is_model(layer)) {
      model(layer);
    } else if (!is_bare) {
      nested_objects(config);
      options(layer["class_name"], config);
    }
  }

 private:
  void nested_objects(Json& config) const {
    for (const auto& [key, value] : config.items()) {
      if (key == "dtype" && value.is_object()) value = Json(value.at("config").at("name"));
      if (key == "layer" || key == "backward_layer") layer(value);
      if (key.ends_with("_regularizer")) move_to(value, "keras.regularizers");
      if (key.ends_with("_constraint")) move_to(value, "keras.constraints");
      if (key.ends_with("_initializer") && move_to(value, "keras.initializers")) {
        Json& options = value["config"];
        options.erase("dtype");
        if (text_field(options, "distribution") == "normal")
          options["distribution"] = "truncated_normal";
      }
      if (key.ends_with("activation")) activation(value);
    }
  }

  void activation(Json& value) const {
    if (value.is_object()) layer(value);
    if (value == "swish") value = "silu";
    if (value == "hard_sigmoid" && is_from_keras_2_) value = old_hard_sigmoid();
  }

  static void options(Json& class_name, Json& config) {
    const std::string name = class_name;
    erase(config, {"implementation", "input_length", "query_shape", "key_shape", "value_shape"});
    if (config.value("time_major", false)) return;  // and so it will be refused
    config.erase("time_major");
    if (name == "InputLayer") rename(config, "batch_input_shape", "batch_shape");
    config.erase("batch_input_shape");
    if (name == "GRU" && !config.contains("reset_after")) config["reset_after"] = false;
    if (name == "LeakyReLU") rename(config, "alpha", "negative_slope");
    if (name == "ThresholdedReLU") {
      class_name = "ReLU";
      rename(config, "theta", "threshold");
    }
    if (name.starts_with("Depthwise") || name.starts_with("Separable")) {
      erase(config, {"kernel_initializer", "kernel_regularizer", "kernel_constraint"});
    }
    if (!name.starts_with("Conv") || name.ends_with("Transpose")) {
      if (name != "GroupNormalization" && config.value("groups", 0) == 1) config.erase("groups");
    }
    if (name.starts_with("SpatialDropout")) config.erase("noise_shape");
    if (name == "ActivityRegularization") config.erase("activity_regularizer");
    if (name == "BatchNormalization" && config.value("axis", Json()).is_array() &&
        config["axis"].size() == 1) {
      config["axis"] = Json(config["axis"][0]);
    }
  }

  void model(Json& whole) const {
    const bool is_sequential = whole["class_name"] == "Sequential";
    whole["module"] = is_sequential ? "keras" : "keras.src.models.functional";
    whole["registered_name"] = is_sequential ? Json() : Json("Functional");
    Json& layers = whole["config"].at("layers");
    if (is_sequential && layers.at(0).at("class_name") != "InputLayer") add_input(whole["config"]);
    for (Json& each : layers) layer(each);
    if (!is_sequential && is_from_keras_2_) rewire(whole["config"]);
  }

  static void add_input(Json& config) {
    Json& layers = config["layers"];
    const Json* first = &layers[0].at("config");
    while (first->contains("layers") || first->is_array()) {
      first = &(first->is_array() ? *first : (*first)["layers"]).at(0).at("config");
    }
    const Json shape = first->value("batch_input_shape", config.value("build_input_shape", Json()));
    if (!shape.is_array()) return;
    const Json input{{"name", text_field(config, "name") + "_first_input"}, {"batch_shape", shape}};
    layers.insert(layers.begin(), object("keras.layers", "InputLayer", input));
  }

  // Keras 2 counts the calls of a nested model from 1, or in some cases from 0.
  static void rewire(Json& config) {
    std::map<std::string, int64_t> first_calls;
    const std::function<void(const Json&)> note_calls = [&](const Json& value) {
      if (is_reference(value)) {
        int64_t& first = first_calls.emplace(safe_name(value[0]), INT64_MAX).first->second;
        first = std::min<int64_t>(first, value[1].get<int32_t>());
      }
      if (value.is_structured()) std::ranges::for_each(value, note_calls);
    };
    std::map<std::string, std::string> classes;
    for (const Json& layer : config["layers"]) {
      classes[name_of(layer)] = layer["class_name"];
      note_calls(layer.at("inbound_nodes"));
    }
    note_calls(config.at("output_layers"));
    const Resolve resolve = [&](const Json& triple) {
      Reference reference = references_in(triple).front();
      reference.layer = safe_name(reference.layer);
      reference.call -= first_calls[reference.layer];
      return reference;
    };
    for (Json& layer : config["layers"]) {
      for (Json& call : layer["inbound_nodes"]) call = rewire_call(layer, call, resolve);
      if (layer["class_name"] == "TFOpLambda") translate(layer);
    }
    for (const char* key : {"input_layers", "output_layers"}) {
      config[key] = replace_references(config.at(key), [&](const Json& triple) {
        const auto [layer, call, output, no_key] = resolve(triple);
        return Json::array({layer, call + (classes[layer] == "Functional" ? 1 : 0), output});
      });
    }
  }

  using Resolve = std::function<Reference(const Json&)>;

  static Json replace_references(Json value, const std::function<Json(const Json&)>& replacement) {
    if (is_reference(value)) return replacement(value);
    for (auto item = value.begin(); value.is_structured() && item != value.end(); ++item) {
      *item = replace_references(*item, replacement);
    }
    return value;
  }

  // There, a call is its first argument's tensors, each with a copy of the keyword arguments.
  static Json rewire_call(const Json& layer, const Json& call, const Resolve& resolve) {
    Json keywords = Json::object();
    const auto tensor = [&](const Json& triple) {
      return triple[0] == "_CONSTANT_VALUE" ? triple[2] : tensor_from(resolve(triple));
    };
    Json first = replace_references(call, [&](const Json& triple) {
      if (triple.size() > 3 && triple[3].is_object())
        keywords = replace_references(triple[3], tensor);
      return tensor(triple);
    });
    const bool is_list = !is_reference(call) && first.is_array();
    const bool is_recurrent =
        layer["config"].contains("return_state") || layer["class_name"] == "Bidirectional";
    if (is_list && is_recurrent && first.size() > 1)
      keywords["initial_state"] = Json(first.begin() + 1, first.end());
    if (is_list && (is_recurrent || first.size() == 1)) first = Json(first.at(0));
    return {{"args", Json::array({first})}, {"kwargs", keywords}};
  }

  static void translate(Json& layer) {
    const std::string function = text_field(layer["config"], "function");
    const auto* found = std::ranges::find(kTranslations, function, &Translation::function);
    if (found == kTranslations.end() || layer["inbound_nodes"].size() != 1) {
      layer["class_name"] = "tf." + function;
      return;
    }
    layer.update(object("keras.src.ops.numpy", found->class_name, {{"name", name_of(layer)}}));
    layer["registered_name"] = found->class_name;
    Json& call = layer["inbound_nodes"][0];
    const Json keywords = std::exchange(call["kwargs"], Json::object());
    for (const auto& [key, value] : keywords.items()) {
      if (key == "y") call["args"].push_back(value);
      if (key != "y" && key != "name") layer["config"][key] = value;
    }
  }

  bool is_from_keras_2_;
};

void upgrade_optimizer(Json& optimizer) {
  if (!optimizer.is_object()) return;
  if (const std::string name = optimizer.at("class_name"); name.starts_with("Custom>")) {
    optimizer["class_name"] = name.substr(name.find('>') + 1);
  }
  if (text_field(optimizer, "registered_name").starts_with("Custom>") &&
      text_field(optimizer, "module").find("keras") != std::string::npos) {
    optimizer.erase("registered_name");
  }
  if (!move_to(optimizer, "keras.optimizers")) return;
  Json& config = optimizer["config"];
  rename(config, "lr", "learning_rate");
  const Json decay = config.value("decay", Json(0));
  erase(config, {"decay", "jit_compile", "is_legacy_optimizer"});
  if (!config.contains("learning_rate") ||
      move_to(config["learning_rate"], "keras.optimizers.schedules")) {
    if (decay != 0) config["decay"] = decay;  // and so it will be refused
  } else if (decay != 0) {
    config["learning_rate"] = object("keras.optimizers.schedules", "InverseTimeDecay",
                                     {{"initial_learning_rate", config["learning_rate"]},
                                      {"decay_steps", 1},
                                      {"decay_rate", decay}});
  }
}

void upgrade_criteria(Json& value, std::string_view module) {
  if (value.is_structured() && !value.contains("class_name")) {
    for (Json& item : value) upgrade_criteria(item, module);
  }
  if (!move_to(value, module)) return;
  Json& config = value["config"];
  if (text_field(config, "reduction") == "auto") config.erase("reduction");
  if (value["class_name"] != "MeanMetricWrapper") {
    config.erase("fn");
    return;
  }
  // It is what Keras 2 made of a name.
  const std::array short_names{"acc", "accuracy", "mae", "mape", "mse", "msle"};
  value = Json(
      config.at(std::ranges::count(short_names, text_field(config, "name")) > 0 ? "name" : "fn"));
  move_to(value, module);
}

}  // namespace

const Json& old_hard_sigmoid() {
  static const Json activation = object(
      "keras", "Sequential",
      {{"name", "old_hard_sigmoid"},
       {"layers",
        Json::array({object("keras.layers", "Rescaling",
                            {{"name", "slope"}, {"scale", 0.2}, {"offset", 0.5}}),
                     object("keras.layers", "ReLU", {{"name", "bounds"}, {"max_value", 1.0}})})}});
  return activation;
}

bool has_old_hard_sigmoid(const Json& model) {
  bool found = false;
  for_each_layer(model, [&](const Json& layer) {
    found |= std::ranges::count(layer.at("config"), old_hard_sigmoid()) > 0;
  });
  return found;
}

Json upgrade_model(Json model, bool is_from_keras_2) {
  unwrap_all(model);
  erase(model, {"keras_version", "backend"});
  Upgrader(is_from_keras_2).layer(model);
  if (model.value("compile_config", Json()).is_object()) {
    model["compile_config"] = upgrade_compilation(model["compile_config"]);
  }
  return model;
}

Json upgrade_compilation(Json arguments) {
  unwrap_all(arguments);
  rename(arguments, "optimizer_config", "optimizer");
  // The shape of the samples' weights now says which they are.
  erase(arguments, {"sample_weight_mode", "run_eagerly", "steps_per_execution", "jit_compile"});
  upgrade_optimizer(arguments["optimizer"]);
  upgrade_criteria(arguments["loss"], "keras.losses");
  for (const char* key : {"metrics", "weighted_metrics"})
    upgrade_criteria(arguments[key], "keras.metrics");
  return arguments;
}

}  // namespace abreast::engine::keras
