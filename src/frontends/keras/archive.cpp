#include "frontends/keras/archive.h"

#include <nlohmann/json.hpp>

#include "core/graph/settings.h"
#include "frontends/keras/dialects.h"

namespace abreast::engine::keras {
namespace {

bool is_legacy_optimizer(const Json& model) {
  const Json compiled = model.value("compile_config", Json::object());
  for (const char* key : {"optimizer", "optimizer_config"}) {
    if (compiled.contains(key) && compiled[key].is_object())
      return compiled[key].at("config").value("is_legacy_optimizer", true);
  }
  return false;
}

}  // namespace

Archive::Archive(const ModelFile& source) try : name(source.name), version(source.version) {
  if (source.weights >= 0) weights = std::make_shared<const Hdf5Reader>(source.weights, name);
  if (weights) top_groups = weights->members("/");
  const auto attribute = [&](const char* key) {
    const std::vector<std::string> texts = weights->texts("/", key);
    return texts.empty() ? "" : texts.front();
  };
  const bool is_bare = source.config.empty();
  if (is_bare) version = attribute("keras_version");
  if (is_bare && weights->count("model_weights") > 0) legacy_root = "model_weights/";
  if (is_bare && !weights->texts("/", "layer_names").empty()) legacy_root = "/";
  if (legacy_root && !is_from_keras_2() && !version.starts_with("3.")) {
    throw bad_input("{} was saved by Keras {}, and only 2.0 and later are supported", name,
                    version.empty() ? "1" : version);
  }
  if (legacy_root && attribute("backend") == "theano") {
    throw bad_input("{} was saved on Theano, whose convolutions are not supported", name);
  }
  const std::string text = is_bare ? attribute("model_config") : source.config;
  if (text.empty()) return;

  Json model = parse_json(text, name);
  if (const std::string training = is_bare ? attribute("training_config") : ""; !training.empty()) {
    model["compile_config"] = parse_json(training, name);
  }
  has_old_optimizer = is_from_keras_2() && is_legacy_optimizer(model);
  if (is_bare || is_from_keras_2()) model = upgrade_model(std::move(model), is_from_keras_2());
  config = std::make_shared<const Json>(std::move(model));
} catch (const Json::exception& error) {
  throw bad_input("{} does not describe a Keras model: {}", source.name,
                  json_problem(error.what()));
}

}  // namespace abreast::engine::keras
