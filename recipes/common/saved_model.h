#pragma once

#include <abreast/command.h>
#include <abreast/weights.h>

#include <nlohmann/json.hpp>

#include "common/files.h"

namespace recipes {

// Stores the model's configuration as a note under the program's name, so that the weights file
// holds everything needed to rebuild the model. See docs/formats.md.
void store_config(abreast::Model& model, const std::string& program, nlohmann::json config);

struct SavedModel {
  // `path` is the weights file, or the --out folder of the run that wrote it.
  SavedModel(const Path& path, const std::string& program);

  template <typename ModelConfig>
  ModelConfig config_as() const try {
    auto read = config.get<ModelConfig>();
    read.check();
    return read;
  } catch (const std::exception& error) {
    throw bad_input("the note in {} is damaged: {}", name, error.what());
  }

  // Throws BadInput unless the file has every weight of the model, with the right shape.
  void check_against(const abreast::Model& model) const;

  std::string name;
  std::map<std::string, at::Tensor> arrays;
  nlohmann::json config;
};

}  // namespace recipes
