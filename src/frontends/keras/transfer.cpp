#include "frontends/keras/transfer.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "frontends/keras/config.h"

namespace abreast::engine::keras {
namespace {

using Weights = std::vector<DeclaredWeight>;
using Paths = std::vector<std::string>;

struct PretrainedLayer {
  std::string name;   // empty if the file does not say
  std::string group;  // as Keras 3 would have it
  Paths arrays;       // in a legacy file
};

void list_declared(const Json& model, const std::string& outer,
                   std::vector<PretrainedLayer>& found) {
  const Json& layers = model.at("config").at("layers");
  const std::vector<std::string> groups = groups_of(layers);
  for (size_t i = 0; i < groups.size(); ++i) {
    if (is_model(layers[i])) list_declared(layers[i], outer + groups[i] + '/', found);
    if (!is_model(layers[i])) found.push_back({name_of(layers[i]), outer + groups[i]});
  }
}

void list_stored(const Hdf5Reader& file, const std::string& outer,
                 std::vector<PretrainedLayer>& found) {
  for (const std::string& member : outer.size() < 1000 ? file.members(outer + "layers") : Paths()) {
    const std::string group = fmt::format("{}layers/{}", outer, member);
    const Paths name = file.texts(group + "/vars", "name");
    if (file.count(group + "/layers") > 0) list_stored(file, group + '/', found);
    if (file.count(group + "/layers") == 0) found.push_back({name.empty() ? "" : name[0], group});
  }
}

// A nested model is one group there, and its layers show only in the names of their weights.
std::vector<PretrainedLayer> list_legacy(const Archive& pretrained) {
  std::vector<PretrainedLayer> found;
  for (const auto& [name, paths] : legacy_layers(pretrained)) {
    found.push_back({name, "", paths});
    std::map<std::string, Paths> inner;
    for (const std::string& path : paths) {
      Paths names = split(path.substr(pretrained.legacy_root->size() + name.size() + 1), '/');
      names.pop_back();
      for (const std::string& part : std::set(names.begin(), names.end()))
        inner[part].push_back(path);
    }
    inner.erase(name);
    for (const auto& [part, own] : inner) found.push_back({part, "", own});
  }
  for (PretrainedLayer& layer : found) std::ranges::replace(layer.name, '/', '_');
  return found;
}

class Matcher {
 public:
  Matcher(const Archive& pretrained, const StoredArchitecture& architecture)
      : pretrained_(pretrained), architecture_(architecture) {
    for (const DeclaredWeight& weight : architecture.weights) {
      if (!weight.is_saved_by_keras) continue;
      if (layers_.empty() || layers_.back().front().layer != weight.layer) layers_.emplace_back();
      layers_.back().push_back(weight);
    }
    if (pretrained.legacy_root) {
      offered_ = list_legacy(pretrained);
    } else {
      pretrained.config ? list_declared(*pretrained.config, "", offered_)
                        : list_stored(*pretrained.weights, "", offered_);
    }
  }

  const std::vector<Weights>& layers() const { return layers_; }

  // Inside a nested model a layer may have its plain name. That must then be unique on both sides.
  WeightSources by_name() const {
    const auto plain = [](const Weights& layer) {
      return layer[0].layer.substr(layer[0].layer.rfind('/') + 1);
    };
    WeightSources sources;
    for (const Weights& layer : layers_) {
      const std::string name = plain(layer);
      if (std::ranges::count(offered_, name, &PretrainedLayer::name) != 1 ||
          std::ranges::count(layers_, name, plain) != 1)
        continue;
      const PretrainedLayer& match = *std::ranges::find(offered_, name, &PretrainedLayer::name);
      take(layer, pretrained_.legacy_root ? match.arrays : paths_under(match.group, layer),
           sources);
    }
    return sources;
  }

  WeightSources by_position() const {
    WeightSources sources;
    if (pretrained_.legacy_root) {
      const auto ours = in_legacy_order(architecture_);
      const auto theirs = legacy_layers(pretrained_);
      for (size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i)
        take(ours[i], theirs[i].second, sources);
    } else {
      for (const Weights& layer : layers_)
        take(layer, paths_under(layer[0].layer_group, layer), sources);
    }
    return sources;
  }

  // The file's layers that have weights, none of which were taken.
  Paths unused(const WeightSources& sources) const {
    std::set<std::string> known;  // used, or listed already as part of a larger layer
    for (const auto& [id, array] : sources) known.insert(array.path);
    Paths names;
    for (const auto& [name, group, arrays] : offered_) {
      if (pretrained_.legacy_root) {
        if (std::ranges::any_of(arrays, [&](const auto& path) { return known.contains(path); }))
          continue;
        known.insert(arrays.begin(), arrays.end());
      } else {
        const std::string first = respell(pretrained_, group + "/vars/0");
        const std::string own = first.substr(0, first.rfind("/vars/"));
        const auto is_inside = [&](const std::string& path) { return path.starts_with(own + '/'); };
        if (!pretrained_.weights->has_arrays(own) || std::ranges::any_of(known, is_inside))
          continue;
      }
      names.push_back(name.empty() ? group : name);
    }
    return names;
  }

 private:
  Paths paths_under(const std::string& group, const Weights& layer) const {
    Paths paths;
    for (const DeclaredWeight& weight : layer)
      paths.push_back(respell(pretrained_, group + '/' + weight.path));
    // One more would mean another kind of layer.
    const size_t cut = paths.back().rfind('/');
    const std::string holder = paths.back().substr(0, cut);
    if (std::to_string(pretrained_.weights->count(holder) - 1) != paths.back().substr(cut + 1))
      paths.clear();
    return paths;
  }

  void take(const Weights& layer, const Paths& paths, WeightSources& sources) const {
    const auto suits = [&](const DeclaredWeight& weight, const std::string& path) {
      return fits({pretrained_.weights, path}, architecture_.graph.parameters[weight.parameter]);
    };
    if (!std::ranges::equal(layer, paths, suits)) return;
    for (size_t i = 0; i < paths.size(); ++i)
      sources[layer[i].parameter] = {pretrained_.weights, paths[i]};
  }

  const Archive& pretrained_;
  const StoredArchitecture& architecture_;
  std::vector<Weights> layers_;
  std::vector<PretrainedLayer> offered_;
};

}  // namespace

Transfer match_weights(const Archive& pretrained, const StoredArchitecture& architecture) try {
  if (!pretrained.weights) throw bad_input("--weights: {} holds no weights", pretrained.name);
  const Matcher matcher(pretrained, architecture);
  const WeightSources named = matcher.by_name();
  const WeightSources placed = matcher.by_position();
  const bool goes_by_name = named.size() >= placed.size();
  Transfer transfer{goes_by_name ? named : placed};
  if (transfer.sources.empty()) {
    throw bad_input("--weights: no layer in {} matches one of the model's, by name or by position",
                    pretrained.name);
  }
  Paths left;
  for (const Weights& layer : matcher.layers()) {
    if (!transfer.sources.contains(layer[0].parameter)) left.push_back(layer[0].layer);
  }
  transfer.summary = fmt::format("{}: weights for {} of {}, matched by {}", pretrained.name,
                                 matcher.layers().size() - left.size(),
                                 format_count(std::ssize(matcher.layers()), "layer"),
                                 goes_by_name ? "name" : "position");
  if (!left.empty()) {
    transfer.warnings.push_back(
        fmt::format("{} has nothing that fits these layers, which keep their weights: {}",
                    pretrained.name, list_some(left, 100)));
  }
  if (const Paths unused = matcher.unused(transfer.sources); !unused.empty()) {
    transfer.warnings.push_back(fmt::format("these layers of {} are not used: {}", pretrained.name,
                                            list_some(unused, 100)));
  }
  return transfer;
} catch (const Json::exception& error) {
  throw bad_input("{} does not describe a Keras model: {}", pretrained.name,
                  json_problem(error.what()));
}

}  // namespace abreast::engine::keras
