#pragma once

#include <functional>
#include <string>

#include "core/graph/graph.h"
#include "runtime/executor/operation.h"
#include "train/loss/losses.h"

namespace abreast::engine {

using ParameterTensors = std::vector<std::pair<ParameterId, at::Tensor>>;

// What a user's loss or metric returns.
struct UserScore {
  at::Tensor value;             // a number, a row for each sample, or the total of a count
  at::Tensor count;             // may be undefined
  ParameterTensors parameters;  // the model's own tensors that it has read
};

// A loss or a metric that is a function of all the outputs and all the labels of the whole batch.
struct UserMetric {
  std::string name;
  std::function<UserScore(const Tensors& outputs, const Tensors& labels)> measure;
  // C++ code may read any tensor's memory, so it is given no sharded one. If it returns a count, it
  // has promised that its totals and counts add up over the shares, and is given each on its own.
  bool takes_plain_tensors = false;
  bool is_by_share = false;
};

// The one number that a score of a batch of this size stands for. A count of 0 gives 0.
at::Tensor reduce_score(const UserScore& score, int64_t batch_size);

// Tries it on made-up outputs.
bool returns_count(const UserMetric& metric, const Graph& graph, const Tensors& example_labels,
                   c10::Device device);

// One rank's part of a score, and of its gradients if those are wanted.
struct Measurement {
  at::Tensor sums;  // a total and a count, in float64
  Tensors gradients;
  ParameterTensors parameter_gradients;
};

// The outputs and `labels` are this rank's rows. `all_labels` may be empty.
Measurement measure(const UserMetric& metric, const Step& step, const Tensors& outputs,
                    const Tensors& labels, const Tensors& all_labels, bool differentiates);

// A user's function of the whole batch's labels and output, such as a custom Keras loss, which
// returns a value for each position.
Criterion user_criterion(
    std::function<at::Tensor(const at::Tensor& labels, const at::Tensor& output)> values);

}  // namespace abreast::engine
