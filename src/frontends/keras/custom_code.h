#pragma once

#include <functional>
#include <string>

#include "train/layers/assembly.h"
#include "train/loss/metrics.h"
#include "train/optim/lr_schedule.h"

namespace abreast::engine::keras {

// The Python that a Keras model refers to. Each `record` is Keras' JSON of one object.
struct CustomCode {
  struct Layer {
    MaskedValues outputs;
    std::vector<std::pair<ParameterId, std::string>>
        weights;  // new ones, and their paths in its group
    std::vector<ValueId> penalties;
    std::vector<LowRankUpdate> low_rank_updates;
  };

  std::function<bool(const std::string& record)> takes;
  // `call` is the record of its arguments, whose tensors are the use's inputs; or empty for just
  // those.
  std::function<Layer(Graph&, const std::string& record, const std::string& call, const LayerUse&)>
      add_layer;
  std::function<Criterion(const std::string& record)> criterion;
  // It gives nothing for a metric that is a mere function.
  std::function<std::optional<MetricRule>(const std::string& record)> stateful_metric;
  std::function<RateSchedule(const std::string& record)> schedule;
};

}  // namespace abreast::engine::keras
