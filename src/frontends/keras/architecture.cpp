#include "frontends/keras/architecture.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "core/graph/names.h"
#include "frontends/keras/config.h"
#include "runtime/executor/elements.h"
#include "train/layers/layer_registry.h"

namespace abreast::engine::keras {
namespace {

std::string class_of(const Json& layer) {
  return std::string(is_operation(layer) ? kOperationPrefix : "") +
         layer.at("class_name").get<std::string>();
}

bool is_input(const Json& layer) {
  return layer.at("class_name") == "InputLayer";
}

void refuse_unsupported_layers(const Json& model, const std::string& file) {
  std::map<std::string, std::vector<std::string>> unsupported;
  for_each_layer(model, [&](const Json& layer) {
    std::string kind = class_of(layer);
    if (kind == "Lambda" || is_custom(layer)) kind += " (custom Python code)";
    if (kind == "InputLayer" || kind == "Sequential" || kind == "Functional" || is_built_in(kind))
      return;
    unsupported[kind].push_back(name_of(layer));
  });
  if (unsupported.empty()) return;
  std::string list;
  for (const auto& [kind, names] : unsupported)
    list += fmt::format("\n  {}: {}", kind, list_some(names));
  throw bad_input("{} has layers that are not supported:{}", file, list)
      .with_hint(
          "a model file never runs code. docs/layers.md lists the layers that it may have; "
          "any other needs abreast.fit() in Python");
}

class Reader {
 public:
  explicit Reader(const Reading& reading) : reading_(reading), assembly_{result_.graph} {
    assembly_.add_inner = [this](const Json& layer, LayerUse use) {
      return add(layer, std::move(use), true);
    };
  }

  StoredArchitecture read(const Json& model) && {
    LayerUse use{.for_keras_2 = reading_.is_from_keras_2 || reading_.is_for_keras_2};
    use.only_infers = reading_.only_infers;
    if (!is_model(model)) return std::move(*this).read_subclassed(model, use);
    use.inputs = add_inputs(model);
    const MaskedValues flows = add(model, use, /*is_wrapped=*/false);
    const Json& config = model["config"];
    std::vector<Reference> ends(flows.size(), {name_of(config["layers"].back())});
    if (config.contains("output_layers")) ends = references_in(config["output_layers"]);
    for (size_t i = 0; i < flows.size(); ++i) {
      std::string name = ends.at(i).key.empty() ? ends[i].layer : ends[i].key;
      if (std::ranges::count(result_.outputs, name, &ModelOutput::name) > 0)
        name += fmt::format("_{}", i);
      result_.outputs.push_back({name, ends[i].layer, flows[i]});
      result_.graph.outputs.push_back(flows[i].value);
    }
    for (const auto& [place, name] : layers_) result_.layers.push_back(name);
    result_.penalties = assembly_.penalties;
    result_.weights = assembly_.weights;
    result_.low_rank_updates = assembly_.low_rank_updates;
    std::ranges::stable_sort(result_.weights, {}, &DeclaredWeight::place);
    return std::move(result_);
  }

 private:
  // It is all one custom layer.
  StoredArchitecture read_subclassed(const Json& model, LayerUse use) && {
    use.name = use.scope = reading_.name;
    use.place = {0};
    for (const InputData& data : reading_.data) {
      result_.inputs.push_back(
          {data.key.empty() ? fmt::format("input_{}", use.inputs.size()) : data.key});
      use.inputs.push_back({result_.graph.add_input(data.shape)});
      // Keras makes a subclassed model's floats float32, and leaves its whole numbers alone.
      if (!c10::isFloatingType(data.type)) input_types_[use.inputs.back().value] = data.type;
    }
    if (use.inputs.empty()) throw bad_input("a subclassed model needs data, to show its shapes");
    for (const MaskedValue& flow : add_custom(model, "", use)) {
      const std::string name = fmt::format("output_{}", result_.outputs.size());
      result_.outputs.push_back({name, name, flow});
      result_.graph.outputs.push_back(flow.value);
    }
    result_.layers = {use.name};
    result_.penalties = assembly_.penalties;
    result_.weights = assembly_.weights;
    result_.low_rank_updates = assembly_.low_rank_updates;
    return std::move(result_);
  }

  bool is_code(const Json& layer) const {
    return reading_.custom != nullptr && !is_model(layer) && reading_.custom->takes(to_line(layer));
  }

  // An input keeps its own type only if code reads it, since built-in layers take float32.
  MaskedValues add_custom(const Json& layer, const std::string& call, const LayerUse& use) {
    for (const MaskedValue& input : use.inputs) {
      if (input_types_.contains(input.value))
        set_type(result_.graph, input.value, input_types_[input.value]);
    }
    const CustomCode::Layer added =
        reading_.custom->add_layer(result_.graph, to_line(layer), call, use);
    for (const auto& [id, path] : added.weights) {
      const bool is_factor = std::ranges::any_of(
          added.low_rank_updates,
          [id = id](const auto& update) { return id == update.left || id == update.right; });
      assembly_.weights.push_back({id, use.name, use.group, path, use.place, true, !is_factor});
    }
    std::ranges::copy(added.low_rank_updates, std::back_inserter(assembly_.low_rank_updates));
    assembly_.penalties.insert(assembly_.penalties.end(), added.penalties.begin(),
                               added.penalties.end());
    return added.outputs;
  }

  // The calls within one use of a model.
  struct Scope {
    const Json& layers;
    const LayerUse& use;
    bool is_wrapped;
    std::vector<std::string> groups = groups_of(layers);
    std::map<std::string, int> indices;
    std::map<std::pair<std::string, int64_t>, MaskedValues>
        results;  // empty while one is being added
  };

  static std::vector<std::pair<std::string, Json>> input_layers(const Json& model) {
    const Json& config = model.at("config");
    const Json& layers = config.at("layers");
    if (model["class_name"] == "Sequential") {
      if (is_input(layers.at(0))) return {{name_of(layers[0]), layers[0]}};
      const Json shape = config.value("build_input_shape", Json());
      const Json made_up{{"class_name", "InputLayer"}, {"config", {{"batch_shape", shape}}}};
      return {{"input", made_up}};
    }
    std::vector<std::pair<std::string, Json>> inputs;
    for (const Reference& reference : references_in(config.at("input_layers"))) {
      const auto layer = std::ranges::find(layers, reference.layer, name_of);
      if (layer == layers.end()) throw bad_input("the model lacks its input '{}'", reference.layer);
      inputs.emplace_back(reference.key.empty() ? reference.layer : reference.key, *layer);
    }
    return inputs;
  }

  MaskedValues add_inputs(const Json& model) {
    const auto layers = input_layers(model);
    std::vector<std::string> names;
    std::vector<std::string> keys;
    std::ranges::transform(layers, back_inserter(names),
                           [](const auto& entry) { return entry.first; });
    std::ranges::transform(reading_.data, back_inserter(keys), &InputData::key);
    const auto matches =
        keys.empty() ? std::vector<size_t>() : match_all_ports("--x", "input", keys, names);
    MaskedValues flows;
    for (const auto& [name, layer] : layers) {
      flows.push_back(
          {add_input(name, layer, keys.empty() ? nullptr : &reading_.data[matches[flows.size()]])});
    }
    return flows;
  }

  ValueId add_input(const std::string& name, const Json& layer, const InputData* data) {
    Settings settings(layer, "input");
    Shape shape = settings.sizes("batch_shape");
    const bool is_open = shape.empty() || std::count(shape.begin() + 1, shape.end(), kAnySize) > 0;
    if (is_open && data == nullptr) {
      throw bad_input("the model leaves the size of its input open")
          .with_hint("show it one with --x");
    }
    if (!shape.empty() && shape.front() > 0) assembly_.batch_size = shape.front();
    shape = shape.empty() ? data->shape : Shape(shape.begin() + 1, shape.end());
    for (const char* key : {"sparse", "ragged", "optional"}) settings.allow_only(key, {"false"});
    const std::string type = settings.text("dtype", "float32");
    const bool is_whole = type == "bool" || type.starts_with("int") || type.starts_with("uint");
    if (!is_whole && type != "float32" && type != "float64") throw settings.unsupported("dtype");
    settings.skip({"name"});
    settings.finish();
    result_.inputs.push_back({name, is_whole ? type : ""});
    if (data != nullptr) shape = fit_input(shape, *data);
    if (element_count(shape) == 0) throw settings.unsupported("batch_shape");
    const ValueId input = result_.graph.add_input(shape);
    input_types_[input] = type_named(type);
    return input;
  }

  MaskedValues add(const Json& layer, LayerUse use, bool is_wrapped) {
    if (++calls_ > limits::kLayerCalls) {
      throw bad_input("{} calls more than {} layers", reading_.name,
                      format_count(limits::kLayerCalls));
    }
    if (is_code(layer)) return add_custom(layer, "", use);
    if (!is_model(layer)) return add_layer(assembly_, Settings(layer, "layer"), std::move(use));
    const Json& config = layer.at("config");
    use.trainable = use.trainable && config.value("trainable", Json()) != false;
    if (const auto masks = use.keywords.find("mask");
        masks != use.keywords.end() && masks->second.size() == use.inputs.size()) {
      for (size_t i = 0; i < use.inputs.size(); ++i) use.inputs[i].mask = masks->second[i].value;
    }
    Scope scope{config.at("layers"), use, is_wrapped};
    for (const Json& each : scope.layers) {
      if (!scope.indices.emplace(name_of(each), scope.indices.size()).second) {
        throw bad_input("the model has two layers named '{}'", name_of(each));
      }
    }
    return layer["class_name"] == "Sequential" ? add_sequential(scope)
                                               : add_functional(scope, config);
  }

  // A layer that two models share has its weights where it first appears.
  LayerUse use_within(const Scope& scope, int index) {
    const Json& layer = scope.layers[index];
    const auto extend = [](const std::string& outer, const std::string& own) {
      return outer.empty() ? own : outer + '/' + own;
    };
    LayerUse use = scope.use;
    use.keywords.clear();
    use.scope = extend(use.scope, name_of(layer));
    use.group = extend(use.group, scope.groups[index]);
    use.place.push_back(index);
    if (!scope.is_wrapped) use.name = use.scope;
    if (!scope.is_wrapped && !is_model(layer)) layers_[use.place] = use.name;
    if (layer.contains("shared_object_id")) {
      const LayerUse& first =
          shared_.emplace(to_line(layer["shared_object_id"]), use).first->second;
      std::tie(use.scope, use.group, use.place) = std::tie(first.scope, first.group, first.place);
    }
    return use;
  }

  MaskedValues add_sequential(const Scope& scope) {
    MaskedValues flows = scope.use.inputs;
    for (int index = 0; index < std::ssize(scope.layers); ++index) {
      if (is_input(scope.layers[index])) continue;
      LayerUse use = use_within(scope, index);
      use.inputs = flows;
      flows = add(scope.layers[index], std::move(use), scope.is_wrapped);
    }
    return flows;
  }

  MaskedValues add_functional(Scope& scope, const Json& config) {
    const std::vector<Reference> inputs = references_in(config.at("input_layers"));
    if (inputs.size() != scope.use.inputs.size()) {
      throw bad_input("the model '{}' takes {}", scope.use.name,
                      format_count(std::ssize(inputs), "input"));
    }
    for (size_t i = 0; i < inputs.size(); ++i)
      scope.results[{inputs[i].layer, 0}] = {scope.use.inputs[i]};
    // In the list's order where that can be, so that few calls have to wait for others.
    for (const Json& layer : scope.layers) {
      if (!layer.at("inbound_nodes").empty()) flow_of(scope, {name_of(layer)}, 0);
    }
    MaskedValues outputs;
    for (Reference reference : references_in(config.at("output_layers"))) {
      // Here, and only here, the calls of a Functional model count from 1.
      const auto index = scope.indices.find(reference.layer);
      if (index != scope.indices.end() &&
          scope.layers[index->second]["class_name"] == "Functional") {
        reference.call = std::max<int64_t>(0, reference.call - 1);
      }
      outputs.push_back(flow_of(scope, reference, 0));
    }
    if (outputs.empty()) throw bad_input("{} has a model with no output", reading_.name);
    return outputs;
  }

  MaskedValue flow_of(Scope& scope, const Reference& reference, int depth) {
    constexpr int kMostWaiting = 1000;
    const auto [entry, is_new] = scope.results.try_emplace({reference.layer, reference.call});
    const auto index = scope.indices.find(reference.layer);
    if (is_new && index != scope.indices.end() && depth < kMostWaiting) {
      const Json& calls = scope.layers[index->second].at("inbound_nodes");
      if (reference.call >= 0 && reference.call < std::ssize(calls)) {
        entry->second = add_call(scope, index->second, calls[reference.call], depth);
      }
    }
    if (reference.output >= 0 && reference.output < std::ssize(entry->second))
      return entry->second[reference.output];
    throw bad_input("an output of layer '{}' cannot be reached from the model's inputs",
                    reference.layer);
  }

  // Arguments that are not tensors join the layer's options.
  MaskedValues add_call(Scope& scope, int index, const Json& call, int depth) {
    const auto flows_in = [&](const Json& value) {
      MaskedValues flows;
      for (const Reference& reference : references_in(value))
        flows.push_back(flow_of(scope, reference, depth + 1));
      return flows;
    };
    const Json& declared = scope.layers[index];
    LayerUse use = use_within(scope, index);
    if (is_code(declared)) {
      use.inputs = flows_in(call);
      return add_custom(declared, to_line(call), use);
    }
    use.inputs.clear();
    Json options = Json::object();
    int position = 0;
    for (const Json& argument : unwrapped(call.at("args"))) {
      const MaskedValues flows = flows_in(argument);
      if (flows.empty()) options[fmt::format("#{}", position)] = argument;
      use.inputs.insert(use.inputs.end(), flows.begin(), flows.end());
      ++position;
    }
    const Json keywords = call.value("kwargs", Json::object());
    for (const auto& [key, value] : keywords.items()) {
      if (MaskedValues flows = flows_in(value); !flows.empty()) {
        use.keywords[key] = std::move(flows);
      } else if (key == "training") {
        obey_training(value, use);
      } else if (!std::ranges::all_of(unwrapped(value), &Json::is_null)) {
        options[key] = value;
      }
    }
    if (is_model(declared)) return add(declared, std::move(use), scope.is_wrapped);
    Json layer{{"class_name", class_of(declared)}, {"config", declared.at("config")}};
    layer["config"].update(options);
    const std::optional<ValueId> unseen = hide_mask(use);
    MaskedValues outputs = add(layer, std::move(use), scope.is_wrapped);
    for (MaskedValue& output : outputs) {
      if (unseen && result_.graph.values[output.value].size() == 2) output.mask = unseen;
    }
    return outputs;
  }

  // Keras 3 hands a recurrent layer no mask of its own accord if that has an initial state, though
  // the layer's sequence of outputs still carries it. Keras 2 does.
  static std::optional<ValueId> hide_mask(LayerUse& use) {
    if (!use.keywords.contains("initial_state") || use.keywords.contains("mask") ||
        use.inputs.empty())
      return std::nullopt;
    if (use.for_keras_2 && use.inputs[0].mask) {
      throw bad_input(
          "layer '{}' has a mask and an initial_state, and Keras 3 ignores that mask where Keras 2 "
          "does not",
          use.name)
          .with_hint("call the layer with mask= as well");
    }
    return std::exchange(use.inputs[0].mask, std::nullopt);
  }

  // Keras 3 replaces a call's `training` with that of fit(), evaluate() or predict(). Keras 2 does
  // not.
  void obey_training(const Json& training, LayerUse& use) const {
    if (!reading_.is_from_keras_2) return;
    if (training == true)
      throw bad_input("layer '{}' is called with training=True, which is not supported", use.name);
    use.only_infers = use.only_infers || training == false;
  }

  const Reading& reading_;
  StoredArchitecture result_;
  Assembly assembly_;
  std::map<std::vector<int>, std::string> layers_;  // by place
  std::map<std::string, LayerUse> shared_;
  std::map<ValueId, at::ScalarType> input_types_;
  int64_t calls_ = 0;
};

}  // namespace

void StoredArchitecture::apply_options(const ModelConfig& config) {
  apply_precision(config);
  for (const DeclaredWeight& weight : weights)
    graph.parameters[weight.parameter].decays =
        std::ranges::count(config.undecayed, path_in_file(weight)) == 0;
}

StoredArchitecture read_architecture(const Json& model, const Reading& reading) try {
  if (reading.custom != nullptr) return Reader(reading).read(model);
  if (!is_model(model) || is_custom(model)) {
    throw bad_input("{} is a {}, and only Sequential and Functional models are supported",
                    reading.name, model.at("class_name").get<std::string>())
        .with_hint(
            "a subclassed model is code, which a model file never runs; use abreast.fit() in "
            "Python");
  }
  refuse_unsupported_layers(model, reading.name);
  return Reader(reading).read(model);
} catch (const Json::exception& error) {
  throw bad_input("{} does not describe a Keras model: {}", reading.name,
                  json_problem(error.what()));
}

}  // namespace abreast::engine::keras
