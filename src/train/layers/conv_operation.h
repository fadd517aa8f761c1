#pragma once

#include "kernels/convolution.h"
#include "runtime/executor/function.h"

namespace abreast::engine {

// A convolution over one or two axes, with the channels last and the kernel as Keras has it: our
// kernels for float32 on a CPU, and `library` elsewhere. Parameters: the kernel, and maybe a bias.
class ConvOperation final : public Operation {
 public:
  // For each axis. An input may be of any size.
  struct Form {
    Shape strides;
    Shape before;
    Shape after;
  };

  ConvOperation(Form form, Function::Body library)
      : form_(std::move(form)), library_(std::move(library)) {}

  Tensors forward(Call& call, const Tensors& inputs) const override;
  Tensors backward(Call& call, const Tensors& output_gradients) const override;
  bool takes_half(c10::Device /*device*/) const override { return true; }
  bool can_defer() const override { return true; }

 private:
  kernels::Convolution shape_for(const at::Tensor& x, const at::Tensor& kernel) const;

  Form form_;
  Function library_;
};

}  // namespace abreast::engine
