#include <nlohmann/json.hpp>
#include <set>

#include "core/graph/settings.h"
#include "frontends/keras/config.h"
#include "frontends/keras/dialects.h"

namespace abreast::engine::keras {
namespace {

Error cannot_express(const std::string& what) {
  return bad_input("--save-format h5: tf-keras cannot express {}", what)
      .with_hint("leave that option out");
}

// Leaves only what Keras 2 writes of each object, at any depth.
void strip(Json& value) {
  if (text_field(value, "class_name") == "function") value = Json(value.at("config"));
  if (&unwrapped(value) != &value) value = Json(unwrapped(value));
  if (value.is_structured()) std::ranges::for_each(value, strip);
  if (!value.is_object() || !value.contains("class_name")) return;
  for (const char* key : {"module", "registered_name", "build_config", "compile_config"})
    value.erase(key);
  Json& config = value["config"];
  if (value["class_name"] == "DTypePolicy" || value["class_name"] == "FloatDTypePolicy") {
    value = Json(config.at("name"));
    return;
  }
  for (auto entry = config.begin(); config.is_object() && entry != config.end();) {
    // These are off in any model that has been read.
    const std::set<std::string> newer{"optional",     "rms_scaling", "use_gate",
                                      "synchronized", "renorm",      "renorm_momentum",
                                      "input_axes",   "output_axes", "from_sorted_ids"};
    const bool is_unset = entry->is_null() && entry.key() != "merge_mode" && entry.key() != "axis";
    entry = is_unset || newer.contains(entry.key()) ? config.erase(entry) : std::next(entry);
  }
}

void downgrade_layer(Json& layer);

void downgrade_activation(Json& activation, const std::string& owner) {
  const std::set<std::string> known{
      "elu",   "exponential", "gelu",    "leaky_relu", "linear",   "log_softmax", "mish",  "relu",
      "relu6", "selu",        "sigmoid", "softmax",    "softplus", "softsign",    "swish", "tanh"};
  if (activation == old_hard_sigmoid()) {
    activation = "hard_sigmoid";
  } else if (activation == "silu") {
    activation = "swish";
  } else if (activation.is_object() && activation["class_name"] != "function") {
    downgrade_layer(activation);
  } else if (activation.is_string() && !known.contains(activation)) {
    throw cannot_express(
        fmt::format("the activation {} of layer '{}'", to_line(activation), owner));
  }
}

Reference only_reference(const Json& value) {
  const std::vector<Reference> found = references_in(value);
  if (found.size() != 1)
    throw bad_input("the model refers to a tensor in a way that Keras does not");
  return found.front();
}

Json triple_of(const Reference& reference, const std::set<std::string>& models) {
  return Json::array({reference.layer, reference.call + (models.contains(reference.layer) ? 1 : 0),
                      reference.output});
}

Json with_triples(Json value, const std::function<Json(const Reference&)>& triple) {
  if (text_field(value, "class_name") == "__keras_tensor__") return triple(only_reference(value));
  for (auto item = value.begin(); value.is_structured() && item != value.end(); ++item)
    *item = with_triples(*item, triple);
  return value;
}

// Moves an operation's options and its second operand into the keyword arguments.
void as_function(Json& layer) {
  const std::string class_name = layer["class_name"];
  const auto* found = std::ranges::find(kTranslations, class_name, &Translation::class_name);
  if (found == kTranslations.end())
    throw cannot_express(fmt::format("the operation '{}' ({})", name_of(layer), class_name));
  for (Json& call : layer.at("inbound_nodes")) {
    if (found->has_two_operands) call["kwargs"]["y"] = call.at("args").at(1);
    for (const auto& [key, value] : layer["config"].items()) {
      if (key != "name" && !value.is_null()) call["kwargs"][key] = value;
    }
  }
  layer["class_name"] = "TFOpLambda";
  layer["config"] = {{"name", name_of(layer)}, {"function", found->function}};
}

Json downgrade_call(const Json& layer, Json call, const std::set<std::string>& models) {
  const Json& arguments = call.at("args");
  Json keywords = call.value("kwargs", Json::object());
  // Keras 2 would obey it, where Keras 3 does not. A model finds its masks for itself.
  keywords.erase("training");
  if (is_model(layer) || references_in(keywords.value("mask", Json())).empty())
    keywords.erase("mask");
  if (layer["class_name"] == "MultiHeadAttention") {
    for (const char* key : {"query_mask", "value_mask", "key_mask"}) keywords.erase(key);
    if (arguments.size() > 1) keywords["value"] = arguments[1];
    if (arguments.size() > 2) keywords["key"] = arguments[2];
  }
  Json first = arguments.empty() ? keywords.at("query") : arguments[0];
  keywords.erase("query");
  keywords = with_triples(keywords, [&](const Reference& r) { return triple_of(r, models); });
  if (first.is_number())
    first = first.get<double>();  // or TensorFlow would want integers throughout
  if (references_in(first).empty()) return Json::array({"_CONSTANT_VALUE", -1, first, keywords});
  const bool is_one = text_field(first, "class_name") == "__keras_tensor__";
  first = with_triples(first, [&](const Reference& reference) {
    Json triple = triple_of(reference, models);
    triple.push_back(keywords);
    return triple;
  });
  return is_one && layer["class_name"] != "TFOpLambda" ? Json::array({first}) : first;
}

void downgrade_wiring(Json& config) {
  std::set<std::string> models;
  std::set<std::string> sequentials;
  for (const Json& layer : config.at("layers")) {
    const bool has_input =
        is_model(layer) && layer["config"].at("layers").at(0).at("class_name") == "InputLayer";
    if (has_input) models.insert(name_of(layer));
    if (has_input && layer["class_name"] == "Sequential") sequentials.insert(name_of(layer));
  }
  for (Json& layer : config["layers"]) {
    if (is_operation(layer)) as_function(layer);
    for (Json& call : layer.at("inbound_nodes")) call = downgrade_call(layer, call, models);
  }
  // Keras 3 already counts from 1 here, but only for Functional models.
  const std::function<void(Json&)> renumber = [&](Json& value) {
    if (value.is_array() && !value.empty() && value[0].is_string()) {
      value = triple_of(only_reference(value), sequentials);
    } else if (value.is_structured()) {
      std::ranges::for_each(value, renumber);
    }
  };
  renumber(config.at("output_layers"));
}

void downgrade_layer(Json& layer) {
  const std::string name = layer.at("class_name");
  Json& config = layer.at("config");
  if (name == "InputLayer") rename(config, "batch_shape", "batch_input_shape");
  if (name == "LeakyReLU") rename(config, "negative_slope", "alpha");
  if (name == "Functional") downgrade_wiring(config);
  if (name == "Sequential" || name == "Functional") config.erase("dtype");
  if (config.contains("return_state") || name == "MultiHeadAttention") config.erase("seed");
  for (const char* key : {"activation", "recurrent_activation"}) {
    if (config.contains(key)) downgrade_activation(config[key], text_field(config, "name"));
  }
}

}  // namespace

Json downgrade_model(Json model) {
  downgrade_layer(model);
  for_each_layer(model, [](Json& layer) { downgrade_layer(layer); });
  strip(model);
  for_each_layer(model, [](Json& layer) {
    if (layer["class_name"] != "MultiHeadAttention") return;
    for (const char* key : {"query_shape", "key_shape", "value_shape"})
      layer["config"][key] = nullptr;
  });
  return model;
}

Json downgrade_compilation(Json arguments) {
  strip(arguments);
  Json training;
  for (const char* key : {"loss", "metrics", "weighted_metrics", "loss_weights"})
    training[key] = arguments.value(key, Json());
  Json& optimizer = training["optimizer_config"] = arguments.at("optimizer");
  optimizer["class_name"] = "Custom>" + optimizer.at("class_name").get<std::string>();
  optimizer["config"]["is_legacy_optimizer"] = false;
  return training;
}

}  // namespace abreast::engine::keras
