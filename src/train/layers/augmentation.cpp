#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include <numbers>

#include "train/layers/hashed_bits.h"
#include "train/layers/layers.h"
#include "train/layers/window.h"

namespace abreast::engine::layers {
namespace {

// In training, it changes each image by two draws of its own that are uniform in (0, 1).
class Augmentation final : public Operation {
 public:
  // The images have their channels first, and the draws have as many axes.
  using Change = std::function<at::Tensor(X images, X first, X second)>;

  Augmentation(const Image& image, const Change& change, RandomKey key)
      : function_([=](const Tensors& x, const Tensors&) {
          const at::Tensor draws = x[1].view({-1, 2, 1, 1, 1});
          const at::Tensor changed =
              change(image.to_torch(x[0]), draws.select(1, 0), draws.select(1, 1));
          return Tensors{image.from_torch(changed).contiguous()};
        }),
        key_(key) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    if (!call.step.training) return inputs;
    Call inner = with_draws(call);
    Tensors outputs = function_.forward(
        inner, {inputs[0], hashed_uniform(call.step, key_, 2, inputs[0].device())});
    call.saved = std::move(inner.saved);
    return outputs;
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    Call inner = with_draws(call);
    return {function_.backward(inner, output_gradients).front()};
  }

 private:
  static Call with_draws(Call call) {
    call.wants_gradient.push_back(false);
    return call;
  }

  Function function_;
  RandomKey key_;
};

ValueId emit_augmentation(LayerBuilder& layer, const Augmentation::Change& change) {
  const Image image(layer, 2);
  const RandomKey key = layer.random_key();
  layer.settings().skip({"bounding_box_format"});  // it is given images alone
  if (layer.use().only_infers) return layer.input();
  return layer.emit(std::make_shared<Augmentation>(image, change, key), layer.inputs(), {},
                    {layer.shape(layer.input())})[0];
}

struct Interval {
  double low = 0;
  double high = 0;

  at::Tensor at(X uniform) const { return uniform.mul(high - low).add_(low); }
};

// One number stands for as much either way.
Interval read_interval(Settings& settings, const std::string& key) {
  const std::vector<double> ends = settings.numbers(key).values;
  if (ends.size() == 1) return {-std::abs(ends[0]), std::abs(ends[0])};
  if (ends.size() != 2) throw settings.unsupported(key);
  return {std::min(ends[0], ends[1]), std::max(ends[0], ends[1])};
}

Interval read_value_range(Settings& settings) {
  return settings.has("value_range") ? read_interval(settings, "value_range") : Interval{0, 255};
}

// Reads images at any points, within them or beyond.
class Sampler {
 public:
  explicit Sampler(Settings& settings)
      : fill_(settings.text("fill_mode", "reflect")),
        fill_value_(settings.number("fill_value", 0)),
        is_nearest_(settings.text("interpolation", "bilinear") == "nearest") {
    settings.allow_only("fill_mode",
                        {R"("reflect")", R"("wrap")", R"("nearest")", R"("constant")"});
    settings.allow_only("interpolation", {R"("bilinear")", R"("nearest")"});
  }

  // Each pixel comes from where `move` takes its place. Both count from the image's centre.
  template <typename Move>
  at::Tensor warp(X images, const Move& move) const {
    const auto centre = [&](int axis) { return static_cast<double>(images.size(axis) - 1) / 2; };
    const auto places = [&](int axis) {
      return at::arange(images.size(axis), images.options()).sub_(centre(axis));
    };
    const auto [down, across] = move(places(2).unsqueeze(1), places(3));
    const at::Tensor y = down.add(centre(2));
    const at::Tensor x = across.add(centre(3));
    if (is_nearest_) return pixels(images, y.round(), x.round());
    const at::Tensor top = y.floor();
    const at::Tensor left = x.floor();
    const auto along = [&](X row) {
      return pixels(images, row, left).lerp(pixels(images, row, left.add(1)), x.sub(left));
    };
    return along(top).lerp(along(top.add(1)), y.sub(top));
  }

 private:
  at::Tensor inside(X places, int64_t size) const {
    const at::Tensor index = places.to(at::kLong);
    if (fill_ == "wrap") return index.remainder(size);
    if (fill_ != "reflect") return index.clamp(0, size - 1);
    const at::Tensor folded = index.remainder(2 * size);
    return folded.minimum(folded.neg().add_(2 * size - 1));
  }

  at::Tensor pixels(X images, X y, X x) const {
    const int64_t height = images.size(2);
    const int64_t width = images.size(3);
    const at::Tensor index = inside(x, width).add(inside(y, height), width).flatten(2);
    at::Tensor found =
        images.flatten(2).gather(2, index.expand({-1, images.size(1), -1})).view(images.sizes());
    if (fill_ != "constant") return found;
    const auto is_beyond = [](X places, int64_t size) {
      return places.lt(0).logical_or_(places.ge(size));
    };
    return found.masked_fill(is_beyond(y, height).logical_or(is_beyond(x, width)), fill_value_);
  }

  std::string fill_;
  double fill_value_;
  bool is_nearest_;
};

// As in Keras, one draw decides for both axes.
ValueId random_flip(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  settings.allow_only("mode", {R"("horizontal")", R"("vertical")", R"("horizontal_and_vertical")"});
  const std::string mode = settings.text("mode", "horizontal_and_vertical");
  Shape axes;
  if (mode != "horizontal") axes.push_back(2);
  if (mode != "vertical") axes.push_back(3);
  return emit_augmentation(layer, [=](X images, X draw, X) {
    return at::where(draw.le(0.5), images.flip(axes), images);
  });
}

ValueId random_rotation(LayerBuilder& layer) {
  const Interval turns = read_interval(layer.settings(), "factor");
  return emit_augmentation(layer, [=, sampler = Sampler(layer.settings())](X images, X draw, X) {
    const at::Tensor angle = turns.at(draw).mul_(2 * std::numbers::pi);
    return sampler.warp(images, [cos = angle.cos(), sin = angle.sin()](X y, X x) {
      return std::pair(x.mul(sin).add(y.mul(cos)), x.mul(cos).sub(y.mul(sin)));
    });
  });
}

ValueId random_translation(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const Interval down = read_interval(settings, "height_factor");
  const Interval across = read_interval(settings, "width_factor");
  return emit_augmentation(layer, [=, sampler = Sampler(settings)](X images, X first, X second) {
    return sampler.warp(images, [&](X y, X x) {
      return std::pair(y.sub(down.at(first), images.size(2)),
                       x.sub(across.at(second), images.size(3)));
    });
  });
}

ValueId random_zoom(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const Interval down = read_interval(settings, "height_factor");
  const bool keeps_ratio = !settings.has("width_factor");
  const Interval across = keeps_ratio ? down : read_interval(settings, "width_factor");
  return emit_augmentation(layer, [=, sampler = Sampler(settings)](X images, X first, X second) {
    return sampler.warp(images, [&](X y, X x) {
      return std::pair(y.mul(down.at(first).add_(1)),
                       x.mul(across.at(keeps_ratio ? first : second).add_(1)));
    });
  });
}

ValueId random_brightness(LayerBuilder& layer) {
  const Interval shift = read_interval(layer.settings(), "factor");
  const Interval range = read_value_range(layer.settings());
  return emit_augmentation(layer, [=](X images, X draw, X) {
    return images.add(shift.at(draw), range.high - range.low).clamp(range.low, range.high);
  });
}

// Keras takes the lower factor from 1. Given one number, it makes that factor 0.
ValueId random_contrast(LayerBuilder& layer) {
  const Interval factor = read_interval(layer.settings(), "factor");
  const Interval gain{1 - std::max(0.0, factor.low), 1 + factor.high};
  const Interval range = read_value_range(layer.settings());
  return emit_augmentation(layer, [=](X images, X draw, X) {
    const at::Tensor mean = images.mean({2, 3}, /*keepdim=*/true);
    return mean.addcmul(images.sub(mean), gain.at(draw)).clamp(range.low, range.high);
  });
}

}  // namespace

Kinds augmentation() {
  return {{"RandomBrightness", random_brightness},
          {"RandomContrast", random_contrast},
          {"RandomFlip", random_flip},
          {"RandomRotation", random_rotation},
          {"RandomTranslation", random_translation},
          {"RandomZoom", random_zoom}};
}

}  // namespace abreast::engine::layers
