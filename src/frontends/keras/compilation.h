#pragma once

#include "core/job/config.h"
#include "frontends/keras/architecture.h"
#include "frontends/keras/archive.h"
#include "train/loss/head.h"
#include "train/optim/optimizer.h"

namespace abreast::engine::keras {

// The arguments of Keras' `model.compile()`, with the job's options applied to them.
class Compilation {
 public:
  Compilation(const Archive& archive, std::vector<ModelOutput> outputs, const ModelConfig& config,
              const CustomCode* custom, int64_t total_steps = 0);

  OptimizerSpec optimizer_spec() const;
  // For each output that has a loss or a metric.
  std::vector<HeadSpec> heads() const;
  // Whether the archive's optimizer state belongs to that optimizer.
  bool keeps_optimizer() const { return !config_.optimizer; }

  // Takes a JSON object of new values for some of the optimizer's options.
  void amend_optimizer(const std::string& options);

  // To save, with the optimizer as it now is.
  Json arguments(const OptimizerSpec& spec, SaveFormat format) const;

 private:
  Settings optimizer() const;
  std::vector<Json> by_output(const Json& wrapped, const char* key) const;
  Json for_outputs(const std::vector<Json>& values) const;
  Json overridden(const Json& compiled, const char* key, const std::vector<std::string>& values,
                  const Json& otherwise, Json (*parse)(const std::string&)) const;

  const Archive& archive_;
  std::vector<ModelOutput> outputs_;
  ModelConfig config_;
  const CustomCode* custom_;  // null if the model has no code
  int64_t total_steps_;
  std::string amendments_ = "{}";
  std::shared_ptr<const Json> arguments_;
  std::shared_ptr<const Json> scaler_;  // the options of the one around the optimizer, if any
};

}  // namespace abreast::engine::keras
