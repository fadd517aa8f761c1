#pragma once

#include <memory>

#include "base/json.h"
#include "core/job/model_file.h"
#include "frontends/keras/hdf5.h"

namespace abreast::engine::keras {

// An unpacked model, open in a worker.
struct Archive {
  explicit Archive(const ModelFile& source);

  bool is_from_keras_2() const { return version.starts_with("2."); }

  std::string name;
  std::string version;
  std::shared_ptr<const Json> config;         // in Keras 3's form; null for weights alone
  std::shared_ptr<const Hdf5Reader> weights;  // null if it has none
  std::vector<std::string> top_groups;        // of those
  // The group that lists the layers, if the weights are laid out in the legacy way.
  std::optional<std::string> legacy_root;
  // Keras 2.11 changed the order of an optimizer's state.
  bool has_old_optimizer = false;
};

}  // namespace abreast::engine::keras
