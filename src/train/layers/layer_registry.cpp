#include "train/layers/layer_registry.h"

#include <fmt/ranges.h>

#include "train/layers/layers.h"

namespace abreast::engine {
namespace {

const std::map<std::string, LayerKind>& registry() {
  static const std::map<std::string, LayerKind> all = [] {
    std::map<std::string, LayerKind> kinds;
    for (const auto family : layers::kFamilies) {
      for (const LayerKind& kind : family()) kinds.emplace(kind.class_name, kind);
    }
    return kinds;
  }();
  return all;
}

Precision read_policy(Settings& settings) {
  Settings policy = settings.nested("dtype", "float32");
  const std::string type = policy.text("name", policy.class_name());
  if (type == "float32") return Precision::fp32;
  if (type == "mixed_bfloat16") return Precision::bf16;
  if (type == "mixed_float16") return Precision::fp16;
  throw bad_input(
      "{}: dtype={} is not supported; only float32, mixed_bfloat16 and mixed_float16 are",
      settings.owner(), type);
}

}  // namespace

bool is_built_in(const std::string& class_name) {
  return registry().contains(class_name);
}

std::string describe_built_ins() {
  std::string text =
      "# Layers\n\n"
      "This page is made from the engine's registry; see "
      "[Contributing](contributing.md#adding-a-layer).\n"
      "Each layer takes all of Keras' options, unless its note says otherwise.\n\n"
      "| Layer | Passes a mask on | Note |\n| --- | --- | --- |\n";
  std::vector<std::string> operations;
  for (const auto& [name, kind] : registry()) {
    if (name.starts_with(kOperationPrefix)) {
      operations.push_back(name.substr(kOperationPrefix.size()));
    } else {
      text += fmt::format("| {} | {} | {} |\n", name, kind.masks == Masks::keep ? "yes" : "no",
                          kind.note);
    }
  }
  return text + fmt::format(
                    "\n## Operations\n\n"
                    "These are what Keras records for `x + y`, `x[:, 0]` and `keras.ops`. None may "
                    "mix the samples of a batch.\n\n{}\n",
                    fmt::join(operations, ", "));
}

MaskedValues add_layer(Assembly& assembly, Settings settings, LayerUse use) {
  const auto entry = registry().find(settings.class_name());
  if (entry == registry().end()) throw bad_input("{} is not supported", settings.owner());
  settings.skip({"name"});
  if (!entry->first.starts_with(kOperationPrefix)) use.precision = read_policy(settings);
  LayerBuilder builder(assembly, std::move(use), settings);
  if (entry->second.masks == Masks::keep) builder.set_mask(builder.mask());
  return builder.finish(entry->second.build(builder));
}

ValueId add_layer(Graph& graph, const std::string& name, Settings settings,
                  const MaskedValues& inputs) {
  Assembly assembly{graph};
  assembly.add_inner = [&](const Json& layer, LayerUse use) {
    return add_layer(assembly, Settings(layer, "layer"), std::move(use));
  };
  const MaskedValues outputs =
      add_layer(assembly, std::move(settings), {.name = name, .scope = name, .inputs = inputs});
  if (outputs.size() > 1 || !assembly.penalties.empty() ||
      (outputs.front().mask && !inputs.front().mask)) {
    throw bad_input(
        "'{}' gives more than one value, a mask or a penalty, which only a Keras model can take",
        name);
  }
  return outputs.front().value;
}

}  // namespace abreast::engine
