#pragma once

#include "core/job/job.h"
#include "runtime/executor/model_part.h"

namespace abreast::engine {

// Each output is a .npy file, and these lie one after another. Returns the bytes of each.
std::vector<Range> prediction_places(const Graph& graph, int64_t samples);

// Writes a model's outputs. If every worker has the file, each writes its own rows. Otherwise they
// are on several hosts, and the leader collects the rows for the supervisor.
class Predictions {
 public:
  Predictions(ModelPart& model, SharedFile file, int64_t samples);

  // Every worker of the plan makes the last two calls.
  void add(const Executor::Part& part);
  void end_batch(int64_t size);
  void finish();

 private:
  struct Output {
    int64_t first_byte;  // after its header
    int64_t row_values;
    std::vector<float> batch;  // this worker's rows among zeros, outside the device's memory
  };

  void write(const Output& output, int64_t first_value, const at::Tensor& values) const;

  ModelPart& model_;
  SharedFile file_;
  bool is_collected_;
  Descriptor staging_file_;
  std::vector<Output> outputs_;
  int64_t rows_done_ = 0;
};

}  // namespace abreast::engine
