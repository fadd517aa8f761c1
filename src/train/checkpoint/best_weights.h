#pragma once

#include "base/file.h"
#include "runtime/executor/parameter_store.h"

namespace abreast::engine {

// A copy of the parameters that a worker holds. It is in a temporary file, so it takes none of the
// memory that the plan has counted on.
class BestWeights {
 public:
  BestWeights(const Graph& graph, const ParameterStore& store);

  void keep() const;
  void restore() const;

  // Flat and on the host; undefined if this worker has none.
  const at::Tensor& value(ParameterId id) const { return values_[id]; }
  std::vector<StateRun> runs(ParameterId id) const;

 private:
  const ParameterStore& store_;
  Mapping mapping_;
  std::vector<at::Tensor> values_;
};

}  // namespace abreast::engine
