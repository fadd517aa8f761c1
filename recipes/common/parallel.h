#pragma once

#include <ATen/core/Tensor.h>
#include <abreast/trainer.h>

namespace recipes {

// Calls work(0) to work(count - 1) on the cores that this process may use.
void parallel_for(int64_t count, const std::function<void(int64_t)>& work);

// Returns one sample's input followed by its labels, all without a batch axis.
using MakeSample = std::function<abreast::Tensors(const abreast::Data::Sample&)>;

// Returns a data set that loads the samples of a batch in parallel. Samples whose first axes differ
// are padded with zeros.
abreast::Data make_dataset(int64_t size, MakeSample make);

// Returns a function that calls `make` once for each sample, and keeps the result in memory.
MakeSample cached(int64_t size, MakeSample make);

}  // namespace recipes
