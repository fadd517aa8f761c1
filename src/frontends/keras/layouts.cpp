#include "frontends/keras/layouts.h"

#include <fmt/ranges.h>

#include "base/text.h"

namespace abreast::engine::keras {
namespace {

// Keras 2.13 and 2.14 list the layers under another name, and each that has weights twice.
constexpr const char* kOldList = "_layer_checkpoint_dependencies";

std::string with_doubled_number(const std::string& group) {
  const size_t cut = group.rfind('_');
  const auto number =
      cut == std::string::npos ? std::nullopt : parse_number<int>(group.substr(cut + 1));
  return number ? fmt::format("{}_{}", group.substr(0, cut), 2 * *number) : group;
}

Error miscounted(const Archive& archive, int64_t found, const std::string& layer, int64_t needed) {
  return bad_input("{} has {} arrays of weights for layer '{}', which takes {}", archive.name,
                   found, layer, needed)
      .with_hint("if the model was saved before it was built, give it a keras.Input first");
}

WeightSources find_legacy_weights(const Archive& archive, const StoredArchitecture& architecture) {
  const auto ours = in_legacy_order(architecture);
  const auto theirs = legacy_layers(archive);
  if (ours.size() != theirs.size()) {
    throw bad_input("{} has weights for {}, but its model has {} with weights", archive.name,
                    format_count(std::ssize(theirs), "layer"), ours.size());
  }
  WeightSources sources;
  for (size_t layer = 0; layer < ours.size(); ++layer) {
    const auto& [name, paths] = theirs[layer];
    if (paths.size() != ours[layer].size())
      throw miscounted(archive, std::ssize(paths), name, std::ssize(ours[layer]));
    for (size_t i = 0; i < paths.size(); ++i)
      sources[ours[layer][i].parameter] = {archive.weights, paths[i]};
  }
  return sources;
}

WeightSources find_grouped_weights(const Archive& archive, const StoredArchitecture& architecture) {
  WeightSources sources;
  std::map<std::string, std::pair<std::string, int64_t>> groups;
  for (const DeclaredWeight& weight : architecture.weights) {
    if (const std::string given = std::string(kGiven) + path_in_file(weight);
        archive.weights->shape(given))
      sources[weight.parameter] = {archive.weights, given};
    if (!weight.is_saved_by_keras) continue;
    const std::string path = respell(archive, weight.layer_group + '/' + weight.path);
    sources.try_emplace(weight.parameter, StoredArray{archive.weights, path});
    ++groups.try_emplace(path.substr(0, path.rfind('/')), weight.layer, 0).first->second.second;
  }
  for (const auto& [group, needs] : groups) {
    const int64_t found = archive.weights->count(group);
    if (found != needs.second) throw miscounted(archive, found, needs.first, needs.second);
  }
  return sources;
}

bool has_scaler(const Archive& archive) {
  return archive.weights->count("optimizer/inner_optimizer/vars") > 0;
}

std::vector<std::string> optimizer_arrays(const Archive& archive) {
  std::vector<std::string> paths;
  if (archive.legacy_root) {
    paths = archive.weights->texts("optimizer_weights", "weight_names");
    for (std::string& path : paths) path.insert(0, "optimizer_weights/");
  }
  const char* group = has_scaler(archive) ? "optimizer/inner_optimizer/vars" : "optimizer/vars";
  for (int64_t i = 0, count = archive.weights->count(group); i < count; ++i)
    paths.push_back(fmt::format("{}/{}", group, i));
  return paths;
}

}  // namespace

bool fits(const StoredArray& array, const Parameter& parameter) {
  return array.file->shape(array.path) == parameter.shape;
}

// On Windows, Keras 2 joined all but the last two names with backslashes.
std::string respell(const Archive& archive, const std::string& path) {
  std::vector<std::string> names = split(path, '/');
  const std::vector<std::string>& top = archive.top_groups;
  const auto has = [&](const std::string& start) {
    return std::ranges::any_of(top,
                               [&](const std::string& name) { return name.starts_with(start); });
  };
  const bool has_old_list = has(kOldList);
  const char* separator = has("layers\\") || has(std::string(kOldList) + '\\') ? "\\" : "/";
  for (size_t i = 0; i + 2 < names.size(); ++i) {
    if (names[i] == "layers") {
      if (has_old_list)
        std::tie(names[i], names[i + 1]) = std::pair(kOldList, with_doubled_number(names[i + 1]));
      ++i;
    } else if (names[i].ends_with(
                   "_dense")) {  // attention's projections were private, until Keras 3.1
      const std::string group =
          fmt::format("{}", fmt::join(std::span(names).first(i + 1), separator));
      if (archive.weights->count(group) == 0) names[i].insert(0, "_");
    }
  }
  return fmt::format("{}/vars/{}", fmt::join(std::span(names).first(names.size() - 2), separator),
                     names.back());
}

std::vector<std::vector<DeclaredWeight>> in_legacy_order(const StoredArchitecture& architecture) {
  std::vector<std::vector<DeclaredWeight>> layers;
  for (const DeclaredWeight& weight : architecture.weights) {
    if (!weight.is_saved_by_keras) continue;
    if (layers.empty() || layers.back().front().place.front() != weight.place.front())
      layers.emplace_back();
    layers.back().push_back(weight);
  }
  for (auto& weights : layers)
    std::ranges::stable_partition(weights, &DeclaredWeight::is_marked_trainable);
  return layers;
}

std::vector<std::pair<std::string, std::vector<std::string>>> legacy_layers(
    const Archive& archive) {
  std::vector<std::pair<std::string, std::vector<std::string>>> layers;
  for (const std::string& name : archive.weights->texts(*archive.legacy_root, "layer_names")) {
    const std::string group = *archive.legacy_root + name;
    std::vector<std::string> paths = archive.weights->texts(group, "weight_names");
    for (std::string& path : paths) path.insert(0, group + '/');
    if (!paths.empty()) layers.emplace_back(name, paths);
  }
  return layers;
}

WeightSources find_weights(const Archive& archive, const StoredArchitecture& architecture) {
  if (!archive.weights) return {};
  WeightSources sources = archive.legacy_root ? find_legacy_weights(archive, architecture)
                                              : find_grouped_weights(archive, architecture);
  for (const auto& [id, array] : sources)
    array.file->require(array.path, architecture.graph.parameters[id].shape);
  return sources;
}

Shape Slot::stored_shape(const Graph& graph) const {
  Shape shape = graph.parameters[parameter].shape;
  if (!mean_axis) return shape;
  if (shape.size() < 2) return {};
  shape.erase(shape.end() + *mean_axis);
  return shape;
}

bool fits_legacy_file(const OptimizerSpec& optimizer) {
  return !optimizer.takes_whole_parameters() && optimizer.class_name != "ScheduleFreeAdamW" &&
         optimizer.slot_count() == optimizer.rule->slot_count();
}

// The averages and the accumulators come first. One kind of the rule's slots comes after another,
// but since Keras 2.11 the first two are side by side, except in RMSprop.
std::vector<Slot> slots_in_order(const StoredArchitecture& architecture,
                                 const OptimizerSpec& optimizer, bool is_old_optimizer) {
  std::vector<Slot> slots;
  const int of_rule = optimizer.rule->slot_count();
  const auto add = [&](int first, int end) {
    for (const DeclaredWeight& weight : architecture.weights) {
      const Parameter& parameter = architecture.graph.parameters[weight.parameter];
      if (parameter.role != Parameter::Role::trainable) continue;
      if (first < of_rule && optimizer.class_name == "Adafactor")
        slots.insert(slots.end(), {{0, weight.parameter, -1}, {0, weight.parameter, -2}});
      for (int slot = first; slot < end; ++slot) {
        if (slot >= of_rule || optimizer.rule->uses(slot, parameter.name, parameter.shape.size()))
          slots.push_back({slot, weight.parameter});
      }
    }
  };
  for (int slot = of_rule; slot < optimizer.slot_count(); ++slot) add(slot, slot + 1);
  const bool has_pairs = of_rule > 1 && optimizer.class_name != "RMSprop" && !is_old_optimizer;
  for (int first = 0, end = has_pairs ? 2 : 1; end <= of_rule; first = end++) add(first, end);
  return slots;
}

StoredState find_optimizer_state(const Archive& archive, const StoredArchitecture& architecture,
                                 const OptimizerSpec& optimizer) {
  if (!archive.weights) return {};
  const std::vector<std::string> paths = optimizer_arrays(archive);
  const Graph& graph = architecture.graph;
  std::vector<Slot> slots = slots_in_order(architecture, optimizer, archive.has_old_optimizer);
  // The iteration and the learning rate come first, where they are stored at all. Adafactor's
  // zeros may follow them.
  const auto first = std::ranges::find_if(
      paths, [&](const auto& path) { return archive.weights->shape(path) != Shape(); });
  slots.erase(slots.begin(), std::ranges::find_if(slots, [&](const Slot& slot) {
                return !slot.mean_axis || !slot.stored_shape(graph).empty();
              }));
  StoredState state;
  if (first != paths.begin()) state.iterations = archive.weights->read_integer(paths.front());
  if (paths.empty() || (first != paths.begin() && state.iterations <= 0))
    return {};  // it was never fitted
  // In Keras 3, the scaler's own begin with an iteration and a rate that it does not use.
  if (has_scaler(archive) && !archive.is_from_keras_2()) {
    state.loss_scale = {
        std::max(1.0, static_cast<double>(archive.weights->read_integer("optimizer/vars/3"))),
        std::max<int64_t>(0, archive.weights->read_integer("optimizer/vars/2"))};
  }

  // Keras 2 also stores slots that are switched off. Keras 2.0 sorted them by name.
  const auto spare = paths.end() - first - std::ssize(slots);
  const bool may_have_spare = archive.is_from_keras_2() || optimizer.rule->slot_count() == 0 ||
                              optimizer.rule->stored_number(0);
  bool is_sound =
      (spare == 0 || (spare > 0 && may_have_spare)) && !archive.version.starts_with("2.0.");
  for (size_t i = 0; is_sound && i < slots.size(); ++i) {
    const StoredArray array{archive.weights, first[static_cast<int64_t>(i)]};
    is_sound = array.file->shape(array.path) == slots[i].stored_shape(graph);
    if (!slots[i].mean_axis) state.slots.emplace_back(slots[i], array);
  }
  if (is_sound) return state;
  return {.warning = fmt::format(
              "the optimizer state in {} does not match the trainable weights, so {} starts afresh",
              archive.name, optimizer.class_name)};
}

}  // namespace abreast::engine::keras
