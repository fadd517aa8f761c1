#pragma once

#include <ATen/core/Tensor.h>

// at::dropout, with a mask that is a hash of each element's place in the whole tensor. So it is the
// same however the tensor is divided, and on any kind of device. The hash's key is one number from
// the script's generator, which torch.manual_seed() and activation checkpointing therefore govern.
namespace abreast::engine {

at::Tensor keyed_dropout(const at::Tensor& x, double rate, bool training);
at::Tensor& keyed_dropout_in_place(at::Tensor& x, double rate, bool training);

}  // namespace abreast::engine
