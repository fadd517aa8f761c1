#include "common/saved_model.h"

#include <fmt/ranges.h>

namespace recipes {
namespace {

constexpr int kVersion = 1;

}  // namespace

void store_config(abreast::Model& model, const std::string& program, nlohmann::json config) {
  config["version"] = kVersion;
  model.note(program, config.dump());
}

SavedModel::SavedModel(const Path& path, const std::string& program) {
  std::error_code absent;
  name = is_directory(path, absent) ? path / "model.safetensors" : path;
  abreast::Weights weights = abreast::read_weights(name);
  arrays = std::move(weights.arrays);
  config = nlohmann::json::parse(weights.notes[program], nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) throw bad_input("{} was not made by `{} train`", name, program);
  if (config["version"] != kVersion) {
    throw BadInput(fmt::format("{} is of version {}, and this program reads version {}", name,
                               config["version"].dump(), kVersion),
                   "use the Abreast that made it, or a later one");
  }
}

void SavedModel::check_against(const abreast::Model& model) const {
  for (const auto& [weight, shape] : model.weight_shapes()) {
    if (const auto found = arrays.find(weight);
        found == arrays.end() || found->second.sizes() != shape)
      throw bad_input("{} has no {} of the shape ({})", name, weight, fmt::join(shape, ", "));
  }
}

}  // namespace recipes
