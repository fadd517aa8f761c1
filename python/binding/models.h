#pragma once

#include "binding.h"
#include "frontends/torch/module.h"

namespace abreast::engine::python {

// A worker has one model, whose nodes all note their parameters here.
const std::shared_ptr<UsedParameters>& used_parameters();

// A loss gives its value, a count if that is a total, and the parameters that it has read.
using PythonLoss = std::function<std::tuple<at::Tensor, at::Tensor, ParameterTensors>(
    const Tensors&, const Tensors&)>;
decltype(UserMetric::measure) measuring(const PythonLoss& loss);

// Inputs, labels and weights.
using PythonBatch = std::tuple<Tensors, Tensors, Tensors>;
Batch batch_of(const PythonBatch& batch);

}  // namespace abreast::engine::python
