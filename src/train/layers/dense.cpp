#include "runtime/executor/precision.h"
#include "train/layers/activation.h"
#include "train/layers/layers.h"
#include "train/layers/products.h"

namespace abreast::engine {
namespace {

// Parameters: the kernel, and maybe a bias. Written by hand so that the kernel's gradient, often
// the largest tensor of a step, is added in place and never exists twice.
class Dense final : public Operation {
 public:
  bool takes_half(c10::Device /*device*/) const override { return true; }
  bool splits_by_columns() const override { return true; }
  bool can_defer() const override { return true; }

  Tensors forward(Call& call, const Tensors& inputs) const override {
    const at::Tensor kernel = call.parameters[0].to(scalar_type(call.precision));
    const at::Tensor x = inputs[0].reshape({-1, kernel.size(0)}).to(kernel.scalar_type());
    if (call.backward_follows)
      call.saved = {kernel, call.gradients[0].defined() ? x : at::Tensor()};
    const at::Tensor bias = call.parameters.size() > 1 ? call.parameters[1] : at::Tensor();
    return {with_rows_of(inputs[0], linear_forward(x, kernel, bias))};
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    const at::Tensor& kernel = call.saved[0];
    const at::Tensor dy =
        output_gradients[0].reshape({-1, kernel.size(1)}).to(kernel.scalar_type());
    if (call.gradients[0].defined()) {
      call.now_or_deferred(
          [sum = call.gradients[0], x = call.saved[1], dy] { add_kernel_gradient(sum, x, dy); });
      if (call.gradients.size() > 1)
        call.gradients[1].add_(dy.sum(0, /*keepdim=*/false, at::kFloat));
    }
    if (!call.wants_gradient[0]) return Tensors(1);
    return {with_rows_of(output_gradients[0], product_with_transpose(dy, kernel))};
  }
};

ValueId build_dense(LayerBuilder& layer) {
  const ValueId input = layer.input(1);
  const int64_t units = layer.settings().positive("units");
  Shape shape = layer.shape(input);
  const auto weights =
      layer.weights({{"kernel", {shape.back(), units}, "glorot_uniform"},
                     {"bias", {units}, "zeros", layer.settings().flag("use_bias", true)}});
  shape.back() = units;
  return emit_activation(layer, layer.emit_with_lora(std::make_shared<Dense>(), weights, shape));
}

}  // namespace

layers::Kinds layers::dense() {
  return {{"Dense", build_dense, Masks::keep, "Not quantization"}};
}

}  // namespace abreast::engine
