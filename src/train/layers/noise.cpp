#include "kernels/dropout.h"

#include <ATen/ops/native_dropout_backward.h>

#include <cmath>
#include <numbers>

#include "train/layers/hashed_bits.h"
#include "train/layers/layers.h"
#include "train/layers/window.h"

namespace abreast::engine {
namespace {

int64_t index_of(RandomKey key) {
  return static_cast<int64_t>(key.bits(0));
}

class Dropout final : public Operation {
 public:
  Dropout(double rate, Shape mask_shape, RandomKey key)
      : rate_(rate), mask_shape_(std::move(mask_shape)), key_(key) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    if (!call.step.training) return inputs;
    Shape shape = mask_shape_;
    if (!shape.empty())
      shape.front() = std::min(shape.front(), inputs[0].size(1));  // a short batch
    const at::Tensor mask = make_mask(call.step, element_count(shape), inputs[0])
                                .view(batched(call.step.positions.size(), shape));
    if (call.backward_follows) call.saved = {mask};
    return {masked(inputs[0], mask)};
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    return {masked(output_gradients[0], call.saved[0])};
  }

  bool takes_half(c10::Device device) const override { return device.is_cuda(); }

 private:
  // A CPU's has the factors, and a GPU's says only which elements are kept.
  at::Tensor make_mask(const Step& step, int64_t columns, const at::Tensor& like) const {
    const auto threshold = static_cast<uint32_t>(std::ldexp(rate_, 24));
    if (!like.is_cpu())
      return hashed_bits(step, index_of(key_), columns, like.device()).ge(int64_t{threshold});
    const uint64_t bits = step.random.bits(index_of(key_));
    at::Tensor mask = like.new_empty({step.positions.size(), columns});
    kernels::fill_dropout_mask({.row_key = static_cast<uint32_t>(bits),
                                .column_key = static_cast<uint32_t>(bits >> 32),
                                .threshold = threshold,
                                .kept = static_cast<float>(1 / (1 - rate_))},
                               step.positions, columns, mask.data_ptr<float>());
    return mask;
  }

  at::Tensor masked(const at::Tensor& x, const at::Tensor& mask) const {
    return x.is_cpu() ? x.mul(mask)
                      : at::native_dropout_backward(x, mask.expand_as(x), 1 / (1 - rate_));
  }

  double rate_;
  Shape mask_shape_;
  RandomKey key_;
};

// In training, x * scale + shift, where both follow from a draw that is uniform in (0, 1).
class Noise final : public Operation {
 public:
  using Draw = std::function<std::pair<at::Tensor, at::Tensor>(const at::Tensor& uniform)>;

  Noise(Draw draw, Shape shape, RandomKey key)
      : draw_(std::move(draw)), shape_(std::move(shape)), key_(key) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    if (!call.step.training) return inputs;
    const at::Tensor uniform =
        hashed_uniform(call.step, key_, element_count(shape_), inputs[0].device());
    const auto [scale, shift] = draw_(uniform.view(batched(-1, shape_)));
    if (call.backward_follows) call.saved = {scale};
    return {shift.addcmul(inputs[0], scale)};
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    return {output_gradients[0].mul(call.saved[0])};
  }

 private:
  Draw draw_;
  Shape shape_;
  RandomKey key_;
};

ValueId emit_noise(LayerBuilder& layer, const Shape& shape, const Noise::Draw& draw) {
  const RandomKey key = layer.random_key();
  if (layer.use().only_infers) return layer.input();
  return layer.emit(std::make_shared<Noise>(draw, shape, key), layer.inputs(), {},
                    {layer.shape(layer.input())})[0];
}

at::Tensor normal(const at::Tensor& uniform, double deviation) {
  return uniform.mul(2).sub_(1).erfinv_().mul_(std::numbers::sqrt2 * deviation);
}

Shape read_noise_shape(LayerBuilder& layer) {
  Shape shape = layer.shape(layer.input());
  const Shape noise = layer.settings().sizes("noise_shape");
  if (noise.empty()) return shape;
  if (noise.size() != shape.size() + 1 || noise[0] != kAnySize)
    throw layer.settings().unsupported("noise_shape");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t size = noise[axis + 1];
    if (size == 1) shape[axis] = 1;
    if (size != kAnySize && size != shape[axis]) throw layer.settings().unsupported("noise_shape");
  }
  return shape;
}

ValueId dropout(LayerBuilder& layer) {
  return layers::emit_dropout(layer, layer.input(), layer.settings().fraction("rate"),
                              read_noise_shape(layer));
}

ValueId spatial_dropout(LayerBuilder& layer, int64_t rank) {
  const Image image(layer, rank);
  layer.settings().skip({"noise_shape"});
  return layers::emit_dropout(layer, layer.input(), layer.settings().fraction("rate"),
                              image.shape_of(Shape(rank, 1), image.channels()));
}

ValueId gaussian_noise(LayerBuilder& layer) {
  const double deviation = layer.settings().number("stddev");
  return emit_noise(layer, layer.shape(layer.input()), [=](const at::Tensor& uniform) {
    return std::pair(uniform.new_ones({}), normal(uniform, deviation));
  });
}

ValueId gaussian_dropout(LayerBuilder& layer) {
  const double rate = layer.settings().fraction("rate");
  return emit_noise(layer, layer.shape(layer.input()), [=](const at::Tensor& uniform) {
    return std::pair(normal(uniform, std::sqrt(rate / (1 - rate))).add_(1), uniform.new_zeros({}));
  });
}

// Klambauer and others (2017): dropped units go to SELU's floor, and mean and variance are
// restored.
ValueId alpha_dropout(LayerBuilder& layer) {
  constexpr double kFloor = -1.6732632423543772 * 1.0507009873554805;
  const double rate = layer.settings().fraction("rate");
  const double gain = 1 / std::sqrt((1 - rate) * (1 + rate * kFloor * kFloor));
  return emit_noise(layer, read_noise_shape(layer), [=](const at::Tensor& uniform) {
    const at::Tensor kept = uniform.ge(rate).to(at::kFloat);
    return std::pair(kept.mul(gain), kept.neg().add_(1 - rate).mul_(gain * kFloor));
  });
}

}  // namespace

ValueId layers::emit_dropout(LayerBuilder& layer, ValueId input, double rate,
                             const Shape& mask_shape) {
  const RandomKey key = layer.random_key();
  if (rate == 0 || layer.use().only_infers) return input;
  return layer.emit(std::make_shared<Dropout>(rate, mask_shape, key), {input}, {},
                    {layer.shape(input)})[0];
}

layers::Kinds layers::noise() {
  constexpr std::string_view kShape = "A `noise_shape` must begin with `None`";
  Kinds kinds{{"AlphaDropout", alpha_dropout, Masks::keep, kShape},
              {"Dropout", dropout, Masks::keep, kShape},
              {"GaussianDropout", gaussian_dropout, Masks::keep},
              {"GaussianNoise", gaussian_noise, Masks::keep}};
  for (const int64_t rank : {1, 2, 3}) {
    kinds.push_back({fmt::format("SpatialDropout{}D", rank),
                     [=](LayerBuilder& layer) { return spatial_dropout(layer, rank); },
                     Masks::keep});
  }
  return kinds;
}

}  // namespace abreast::engine
