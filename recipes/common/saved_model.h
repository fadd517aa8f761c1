#pragma once

#include <abreast/command.h>
#include <abreast/weights.h>

#include <nlohmann/json.hpp>

#include "common/files.h"

namespace recipes {

// A recipe's model is its weights, with a note under the program's name of all else that it needs.
// See docs/formats.md.
void store_config(abreast::Model& model, const std::string& program, nlohmann::json config);

struct SavedModel {
  // `path` is the file, or the --out of the run that made it.
  SavedModel(const Path& path, const std::string& program);

  template <typename ModelConfig>
  ModelConfig config_as() const try {
    auto read = config.get<ModelConfig>();
    read.check();
    return read;
  } catch (const std::exception& error) {
    throw bad_input("the note in {} is damaged: {}", name, error.what());
  }

  // All of the model's weights must be here, in their shapes.
  void check_against(const abreast::Model& model) const;

  std::string name;
  std::map<std::string, at::Tensor> arrays;
  nlohmann::json config;
};

}  // namespace recipes
