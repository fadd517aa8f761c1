#pragma once

#include "runtime/device/cuda.h"
#include "runtime/executor/stage_run.h"

namespace abreast::engine {

// Both passes of a whole graph of built-in layers on a GPU, as a CUDA graph. It serves every step
// with the same positions and shapes. The loss comes between the passes, and is not part of it.
class CapturedStep {
 public:
  // Whether the stage's kernels are the same in each such step, with no collective among them.
  static bool suits(const StageContext& stage);

  // Throws unless a first replay gives what the eager passes do. It changes nothing in the store.
  CapturedStep(const StageContext& stage, const Step& step, const ValueMap& inputs);

  // Returns the graph's outputs.
  ValueMap forward(RandomKey random, const ValueMap& inputs);
  void backward(const ValueMap& output_gradients);

 private:
  void capture(Step step, const ValueMap& outputs);
  // What the passes add to or move.
  Tensors state() const;

  const StageContext& stage_;
  std::unique_ptr<CudaGraph> graph_;  // before the tensors that are in its memory
  std::vector<int64_t> bit_indices_;  // of the random bits that the layers draw
  at::Tensor bits_;
  ValueMap inputs_;
  ValueMap outputs_;
  ValueMap output_gradients_;
};

}  // namespace abreast::engine
