#pragma once

#include <memory>

#include "keras/compilation.h"
#include "worker/model_part.h"
#include "worker/own_code.h"

namespace abreast {

// Where a job's model and its weights come from, and the form in which they are saved.
class Origin {
 public:
  Origin(const Origin&) = delete;
  Origin& operator=(const Origin&) = delete;
  virtual ~Origin() = default;

  // Throws if it could not be trained and saved in this way.
  virtual void check_training(const keras::Compilation& /*compilation*/,
                              const OptimizerSpec& /*spec*/) {}
  virtual void load_weights(const ModelPart& model) const = 0;
  virtual void load_optimizer(const ModelPart& /*model*/, Optimizer& /*optimizer*/) const {}
  // Every worker of the plan calls it, and the lead writes into the descriptor.
  virtual Saved save(const ModelPart& model, const Optimizer& optimizer,
                     const keras::Compilation& compilation, int descriptor) const = 0;
  // The same, with all that callbacks may read; and the way back for what they have changed.
  virtual Saved save_for_callbacks(const ModelPart& model, const Optimizer& optimizer,
                                   const keras::Compilation& compilation, int descriptor) const {
    return save(model, optimizer, compilation, descriptor);
  }
  virtual void load_from_callbacks(const ModelPart& model, Optimizer& optimizer,
                                   int descriptor) const = 0;

  keras::Archive archive;
  OwnModel model;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;

 protected:
  explicit Origin(const keras::ModelSource& source) : archive(source) {}
};

// Those that are about single nodes and parameters.
inline void apply_overrides(keras::Architecture& architecture, const keras::Overrides& overrides) {
  Graph& graph = architecture.graph;
  for (Node& node : graph.nodes) node.precision = overrides.precision.value_or(node.precision);
  graph.has_half_gradients = overrides.has_half_gradients;
  for (const DeclaredWeight& weight : architecture.weights) {
    graph.parameters[weight.parameter].decays =
        std::ranges::count(overrides.undecayed, keras::path_in_file(weight)) == 0;
  }
}

// `data` settles the sizes that the model leaves open.
std::unique_ptr<Origin> keras_origin(const Job& job, const std::vector<keras::InputData>& data,
                                     const keras::CustomCode* custom);
std::unique_ptr<Origin> own_origin(const Job& job, OwnModel model);

}  // namespace abreast
