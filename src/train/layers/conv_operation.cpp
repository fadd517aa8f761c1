#include "train/layers/conv_operation.h"

#include "kernels/matrix.h"
#include "runtime/device/channels.h"
#include "runtime/device/threads.h"

namespace abreast::engine {
namespace {

using kernels::Convolution;
using kernels::Lane;

const float* values(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}

bool is_ours(const Call& call, const at::Tensor& given) {
  return given.is_cpu() && call.precision == Precision::fp32;
}

// The threads of one pass.
class ThreadTeam {
 public:
  ThreadTeam(const Convolution& shape, const at::Tensor& like)
      : method(kernels::suits_winograd(shape) ? kernels::kWinograd : kernels::kByPatches),
        parts_(shape.samples * shape.down.output * shape.across.output, /*least_size=*/256),
        scratch_(like.new_empty({size(), kernels::padded(method.scratch_size(shape))})) {}

  int64_t size() const { return parts_.count(); }
  void run(const std::function<void(Lane)>& work) const {
    parts_.run([&](int64_t part, Range) {
      work({part, size(), scratch_.data_ptr<float>() + part * scratch_.stride(0)});
    });
  }

  const kernels::ConvolutionMethod& method;

 private:
  Parts parts_;
  at::Tensor scratch_;
};

// Threads divide the samples if each can afford a sum of its own, and otherwise the filters.
void add_filter_gradient(const Convolution& shape, const at::Tensor& x, const at::Tensor& dy,
                         const at::Tensor& sum) {
  const ThreadTeam threads(shape, x);
  constexpr int64_t kUnit = kernels::kColumnMultiple;
  if (threads.size() == 1 || sum.numel() > 1 << 18) {
    threads.run([&](Lane lane) {
      const Range units = lane.part_of(divide_up(shape.filters, kUnit));
      if (units.empty()) return;
      threads.method.add_kernel_gradient(
          shape, {.scratch = lane.scratch},
          {units.begin * kUnit, std::min(shape.filters, units.end * kUnit)}, values(x), values(dy),
          sum.data_ptr<float>());
    });
    return;
  }
  const at::Tensor sums = sum.new_zeros({threads.size(), sum.numel()});
  threads.run([&](Lane lane) {
    threads.method.add_kernel_gradient(shape, lane, {0, shape.filters}, values(x), values(dy),
                                       sums.data_ptr<float>() + lane.index * sum.numel());
  });
  sum.add_(sums.sum(0).view_as(sum));
}

}  // namespace

Convolution ConvOperation::shape_for(const at::Tensor& x, const at::Tensor& kernel) const {
  const auto axis = [&](int64_t i) {
    const int64_t room = form_.before[i] + x.size(i + 1) + form_.after[i] - kernel.size(i);
    return Convolution::Axis{x.size(i + 1), room / form_.strides[i] + 1, kernel.size(i),
                             form_.strides[i], form_.before[i]};
  };
  return {x.size(0), x.dim() == 4 ? axis(0) : Convolution::Axis(), axis(x.dim() - 3),
          kernel.size(-2), kernel.size(-1)};
}

Tensors ConvOperation::forward(Call& call, const Tensors& inputs) const {
  if (!is_ours(call, inputs[0])) return library_.forward(call, inputs);
  const at::Tensor x = inputs[0].contiguous();
  const at::Tensor& kernel = call.parameters[0];
  const float* bias = call.parameters.size() > 1 ? values(call.parameters[1]) : nullptr;
  const Convolution shape = shape_for(x, kernel);
  const at::Tensor y =
      x.new_empty({shape.samples, shape.down.output, shape.across.output, shape.filters});
  const ThreadTeam threads(shape, x);
  threads.run([&](Lane lane) {
    threads.method.forward(shape, lane, values(x), values(kernel), bias, y.data_ptr<float>());
  });
  if (call.backward_follows) call.saved = {x};
  return {x.dim() == 4 ? y : y.squeeze(1)};
}

Tensors ConvOperation::backward(Call& call, const Tensors& output_gradients) const {
  if (!is_ours(call, output_gradients[0])) return library_.backward(call, output_gradients);
  const at::Tensor& x = call.saved[0];
  const at::Tensor& kernel = call.parameters[0];
  const at::Tensor dy = output_gradients[0].contiguous();
  const Convolution shape = shape_for(x, kernel);
  if (const at::Tensor& sum = call.gradients[0]; sum.defined())
    call.now_or_deferred([=] { add_filter_gradient(shape, x, dy, sum); });
  if (call.gradients.size() > 1 && call.gradients[1].defined()) {
    const Shifted rows{dy.view({-1, shape.filters, 1})};
    call.gradients[1].add_(channel_sums(rows, rows)[0]);
  }
  if (!call.wants_gradient[0]) return Tensors(1);
  const at::Tensor dx = x.new_empty(x.sizes());
  const ThreadTeam threads(shape, x);
  threads.run([&](Lane lane) {
    threads.method.backward(shape, lane, values(dy), values(kernel), dx.data_ptr<float>());
  });
  return {dx};
}

}  // namespace abreast::engine
