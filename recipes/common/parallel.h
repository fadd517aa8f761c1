#pragma once

#include <ATen/core/Tensor.h>
#include <abreast/trainer.h>

namespace recipes {

// Calls work(0) to work(count - 1) on the cores that this process may use.
void parallel_for(int64_t count, const std::function<void(int64_t)>& work);

// One sample's input and labels, with no axis for the batch.
using MakeSample = std::function<abreast::Tensors(const abreast::Data::Sample&)>;

// Samples that are made side by side, and padded with zeros where their first axes differ.
abreast::Data make_dataset(int64_t size, MakeSample make);

// It makes each sample once, and keeps it.
MakeSample cached(int64_t size, MakeSample make);

}  // namespace recipes
