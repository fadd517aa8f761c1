#include "detect/pretrained.h"

#include <ATen/ops/zeros.h>

#include "common/saved_model.h"

namespace recipes::detect {
namespace {

using abreast::Tensors;

// Sorts a Keras file's layers by the numbers in their names. Keras numbers layers as they are
// created, and ports of YOLOv3 create them in Darknet's order.
struct KerasLayers {
  explicit KerasLayers(const Arrays& arrays) {
    std::map<std::tuple<size_t, std::string, std::string>, Tensors> by_number;
    for (const auto& [path, array] : arrays) {
      const std::string layer = path.substr(0, path.rfind('/'));
      const std::string digits = layer.substr(layer.find_last_not_of("0123456789") + 1);
      by_number[{digits.size(), digits, layer}].push_back(array);
    }
    for (const auto& [number, layer] : by_number)
      (layer.front().dim() == 4 ? convolutions : norms).push_back(layer);
  }

  // Removes the next section's weights from the queues, and returns them in the order of
  // weights_of().
  Tensors take(const Section& section) {
    constexpr double kKerasEpsilon = 1e-3;
    const Tensors convolution = convolutions.front();
    convolutions.pop_front();
    if (section.kind == Section::Kind::head) return {convolution.rbegin(), convolution.rend()};
    if (convolution.size() != 1 || norms.empty() || norms.front().size() != 4) return {};
    const Tensors norm = norms.front();
    norms.pop_front();
    return {norm[1], norm[0], norm[2], norm[3].add(kKerasEpsilon - kNormEpsilon), convolution[0]};
  }

  std::deque<Tensors> convolutions;
  std::deque<Tensors> norms;
};

Arrays read_keras(const Path& path, const std::string& preset) {
  KerasLayers layers(abreast::read_weights(path).arrays);
  const auto mismatch = [&](const std::string& detail) {
    return BadInput(fmt::format("{} is not the {} network: {}", path.string(), preset, detail),
                    "check --preset");
  };
  if (layers.convolutions.empty()) throw mismatch("it has no convolutions");
  const std::vector<Section> sections = sections_of(preset, 1);
  Arrays arrays;
  for (size_t i = 0; i < sections.size() && !layers.convolutions.empty(); ++i) {
    if (!sections[i].has_weights()) continue;
    const Tensors given = layers.take(sections[i]);
    std::vector<WeightSpec> specs = weights_of(sections, i);
    for (size_t k = 0; WeightSpec& spec : specs) {
      if (sections[i].kind == Section::Kind::head) spec.shape.back() = given.back().size(3);
      if (given.size() != specs.size() || given[k].sizes() != spec.shape)
        throw mismatch("it has nothing like " + spec.name);
      arrays[spec.name] = given[k++];
    }
  }
  if (!layers.convolutions.empty()) throw mismatch("it has more convolutions");
  return arrays;
}

}  // namespace

Pretrained::Pretrained(const Path& path, const std::string& preset) : name(path) {
  const std::string ending = lowercase(path.extension());
  if (std::error_code absent; ending == ".safetensors" || is_directory(path, absent)) {
    const SavedModel saved(path, kProgram);
    saved_config = saved.config_as<ModelConfig>();
    if (saved_config->preset != preset)
      throw bad_input("{} needs --preset {}", name, saved_config->preset);
    saved.check_against(build_network(*saved_config));
    arrays = saved.arrays;
  } else {
    const bool is_keras = ending == ".h5" || ending == ".hdf5" || ending == ".keras";
    arrays = is_keras ? read_keras(path, preset) : read_darknet(path, preset);
  }
  for (const auto& [weight, array] : arrays) {
    if (!array.isfinite().all().item<bool>())
      throw bad_input("in {}, {} has values that are not numbers", name, weight);
  }
}

bool Pretrained::has_heads_for(const ModelConfig& config) const {
  if (saved_config) return saved_config->classes == config.classes;
  const std::vector<Section> sections = sections_of(config.preset, std::ssize(config.classes));
  const WeightSpec bias = weights_of(sections, sections.size() - 2).front();
  return arrays.contains(bias.name) && arrays.at(bias.name).sizes() == bias.shape;
}

Arrays initial_weights(const ModelConfig& config, const std::optional<Pretrained>& pretrained) {
  Arrays arrays = pretrained ? pretrained->arrays : Arrays();
  if (pretrained && pretrained->has_heads_for(config)) return arrays;
  const std::vector<Section> sections = sections_of(config.preset, std::ssize(config.classes));
  for (size_t i = 0; i < sections.size(); ++i) {
    if (sections[i].kind != Section::Kind::head) continue;
    const std::vector<WeightSpec> specs = weights_of(sections, i);
    arrays.erase(specs.back().name);
    // The initial objectness is 0.01 (Lin and others, 2017). Otherwise the many background priors
    // would dominate the loss.
    const at::Tensor bias = arrays[specs.front().name] = at::zeros(specs.front().shape);
    bias.view({kAnchorsPerScale, -1}).select(1, kBoxValues - 1).fill_(std::log(1.0 / 99));
  }
  return arrays;
}

}  // namespace recipes::detect
