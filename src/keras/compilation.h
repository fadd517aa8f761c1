#pragma once

#include "keras/architecture.h"
#include "keras/archive.h"
#include "keras/overrides.h"
#include "model/head.h"

namespace abreast::keras {

// The arguments of Keras' `model.compile()`.
class Compilation {
 public:
  Compilation(const Archive& archive, std::vector<Output> outputs, const Overrides& overrides);

  Settings optimizer() const;
  // For each output that has a loss or a metric.
  std::vector<HeadSpec> heads(const CustomCode* custom = nullptr, bool has_own_loss = false) const;
  // Whether the archive's optimizer state belongs to optimizer().
  bool keeps_optimizer() const { return !overrides_.optimizer; }

  // To save. The optimizer is named as Keras spells it, and has this rate unless it has a schedule.
  Json arguments(const std::string& optimizer_class, double learning_rate) const;

 private:
  std::vector<Json> by_output(const Json& wrapped, const char* key) const;
  Json for_outputs(const std::vector<Json>& values) const;
  Json listed_metrics(const std::vector<std::string>& values) const;
  Json overridden(const Json& compiled, const char* key, const std::vector<std::string>& values,
                  Json (*parse)(const std::string&)) const;

  const Archive& archive_;
  std::vector<Output> outputs_;
  Overrides overrides_;
  std::shared_ptr<const Json> arguments_;
};

}  // namespace abreast::keras
