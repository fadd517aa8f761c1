#include "frontends/keras/config.h"

#include <map>
#include <nlohmann/json.hpp>

#include "core/graph/settings.h"

namespace abreast::engine::keras {
namespace {

// Conv2DTranspose becomes conv2d_transpose, and ReLU re_lu.
std::string snake_case(std::string_view name) {
  const auto is = [&](size_t i, int (*test)(int)) {
    return i < name.size() && test(static_cast<unsigned char>(name[i])) != 0;
  };
  std::string result;
  for (size_t i = 0; i < name.size(); ++i) {
    if (i > 0 && is(i, isupper) && (is(i + 1, islower) || is(i - 1, islower))) result += '_';
    result += static_cast<char>(std::tolower(static_cast<unsigned char>(name[i])));
  }
  return result;
}

template <typename Value, typename Visit>
void visit_layers(Value& holder, const Visit& visit) {
  if (!holder.contains("config")) return;
  Value& config = holder["config"];
  const auto enter = [&](Value& layer) {
    visit(layer);
    visit_layers(layer, visit);
  };
  if (is_model(holder)) std::ranges::for_each(config.at("layers"), enter);
  for (const char* key : {"layer", "backward_layer"}) {
    if (config.contains(key) && config[key].is_object()) enter(config[key]);
  }
}

void collect(const Json& wrapped, const std::string& key, std::vector<Reference>& found) {
  const Json& value = unwrapped(wrapped);
  if (text_field(value, "class_name") == "__keras_tensor__") {
    collect(value.at("config").at("keras_history"), key, found);
  } else if (is_reference(value)) {
    found.push_back(
        {value[0].get<std::string>(), value[1].get<int32_t>(), value[2].get<int32_t>(), key});
  } else if (value.is_array()) {
    for (const Json& item : value) collect(item, key, found);
  } else if (value.is_object()) {
    std::map<std::string, const Json*> sorted;
    for (const auto& [name, item] : value.items()) sorted[name] = &item;
    for (const auto& [name, item] : sorted) collect(*item, name, found);
  }
}

void freeze_within(Json& model, const std::string& prefix, const std::vector<std::string>& names) {
  for (Json& layer : model.at("config").at("layers")) {
    const std::string name = prefix + name_of(layer);
    if (is_model(layer)) {
      freeze_within(layer, name + '/', names);
    } else if (!is_operation(layer) && std::ranges::count(names, name) > 0) {
      layer["config"]["trainable"] = false;
      for_each_layer(layer, [](Json& inner) {
        if (inner.at("class_name") != "InputLayer" && !is_operation(inner))
          inner["config"]["trainable"] = false;
      });
    }
  }
}

}  // namespace

void rename(Json& config, const char* from, const char* to) {
  if (!config.contains(from)) return;
  Json value = std::move(config[from]);
  config.erase(from);
  config[to] = std::move(value);
}

bool is_reference(const Json& value) {
  return value.is_array() && value.size() >= 3 && value[0].is_string() && value[1].is_number();
}

bool is_model(const Json& layer) {
  const std::string class_name = text_field(layer, "class_name");
  return class_name == "Sequential" || class_name == "Functional";
}

bool is_operation(const Json& layer) {
  return text_field(layer, "module").starts_with("keras.src.ops");
}

std::string name_of(const Json& layer) {
  return layer.contains("name") ? layer["name"] : layer.at("config").at("name");
}

void for_each_layer(const Json& holder, const std::function<void(const Json&)>& visit) {
  visit_layers(holder, visit);
}

void for_each_layer(Json& holder, const std::function<void(Json&)>& visit) {
  visit_layers(holder, visit);
}

std::vector<Reference> references_in(const Json& value) {
  std::vector<Reference> found;
  collect(value, "", found);
  return found;
}

Json tensor_from(const Reference& reference) {
  // Keras takes only the history from this, and works out the rest again.
  return {{"class_name", "__keras_tensor__"},
          {"config",
           {{"shape", Json::array({nullptr})},
            {"dtype", "float32"},
            {"keras_history", Json::array({reference.layer, reference.call, reference.output})}}}};
}

// A group is named after its layer's class, and not after the layer.
std::vector<std::string> groups_of(const Json& layers) {
  std::vector<std::string> groups;
  std::map<std::string, int> seen;
  for (const Json& layer : layers) {
    const std::string name = is_operation(layer) ? "" : snake_case(text_field(layer, "class_name"));
    const int earlier = seen[name]++;
    groups.push_back("layers/" + name + (earlier > 0 ? fmt::format("_{}", earlier) : ""));
  }
  return groups;
}

void freeze(Json& model, const std::vector<std::string>& layers) {
  freeze_within(model, "", layers);
}

}  // namespace abreast::engine::keras
