#pragma once

#include "keras/architecture.h"
#include "keras/archive.h"
#include "keras/overrides.h"
#include "model/head.h"
#include "model/optimizer.h"

namespace abreast::keras {

// The arguments of Keras' `model.compile()`.
class Compilation {
 public:
  Compilation(const Archive& archive, std::vector<Output> outputs, const Overrides& overrides);

  OptimizerSpec optimizer_spec() const;
  // For each output that has a loss or a metric.
  std::vector<HeadSpec> heads(const CustomCode* custom = nullptr, bool has_own_loss = false) const;
  // Whether the archive's optimizer state belongs to that optimizer.
  bool keeps_optimizer() const { return !overrides_.optimizer; }

  // Takes a JSON object of new values for some of the optimizer's options.
  void amend_optimizer(const std::string& options);

  // To save, with the optimizer as it now is.
  Json arguments(const OptimizerSpec& spec, SaveFormat format) const;

 private:
  Settings optimizer() const;
  std::vector<Json> by_output(const Json& wrapped, const char* key) const;
  Json for_outputs(const std::vector<Json>& values) const;
  Json listed_metrics(const std::vector<std::string>& values) const;
  Json overridden(const Json& compiled, const char* key, const std::vector<std::string>& values,
                  Json (*parse)(const std::string&)) const;

  const Archive& archive_;
  std::vector<Output> outputs_;
  Overrides overrides_;
  std::string amendments_ = "{}";
  std::shared_ptr<const Json> arguments_;
  std::shared_ptr<const Json> scaler_;  // the options of the one around the optimizer, if any
};

}  // namespace abreast::keras
