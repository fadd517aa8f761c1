#include <ATen/ops/upsample_bilinear2d.h>

#include "train/layers/layers.h"
#include "train/layers/window.h"

namespace abreast::engine::layers {
namespace {

ValueId reshape(LayerBuilder& layer) {
  return emit_reshape(layer, layer.settings().sizes("target_shape"));
}

ValueId flatten(LayerBuilder& layer) {
  const auto rank = std::ssize(layer.shape(layer.input()));
  if (rank == 0) {
    layer.settings().skip({"data_format"});
    return emit_reshape(layer, {1});
  }
  // In either format, the channels end up varying fastest.
  return layer.map(
      [image = Image(layer, rank - 1)](X x) { return image.to_torch(x).movedim(1, -1).flatten(1); },
      layer.input());
}

ValueId permute(LayerBuilder& layer) {
  return layer.map(
      [axes = batched(0, layer.settings().sizes("dims"))](X x) { return x.permute(axes); },
      layer.input());
}

ValueId repeat_vector(LayerBuilder& layer) {
  const int64_t count = layer.settings().positive("n");
  return layer.map([=](X x) { return x.unsqueeze(1).expand({-1, count, -1}).contiguous(); },
                   layer.input());
}

// Cropping is padding with the opposite sign.
ValueId pad(LayerBuilder& layer, int64_t rank, const std::string& key, int64_t sign) {
  const Image image(layer, rank);
  const Shape cells = layer.settings().sizes(key);
  const auto count = std::ssize(cells);
  if ((count != 1 && count != rank && count != 2 * rank) || std::ranges::min(cells) < 0) {
    throw layer.settings().unsupported(key);
  }
  Margins margins;
  for (int64_t end = 0; end < 2 * rank; ++end) {
    (end % 2 == 0 ? margins.before : margins.after)
        .push_back(sign * cells[end * count / (2 * rank)]);
  }
  return layer.map([=](X x) { return image.from_torch(margins.apply(image.to_torch(x))); },
                   layer.input());
}

ValueId upsample(LayerBuilder& layer, int64_t rank) {
  const Image image(layer, rank);
  const Shape factors = image.for_each_axis(layer, "size", {2});
  Shape extent = image.extent();
  std::ranges::transform(extent, factors, extent.begin(), std::multiplies());
  if (rank == 2 && layer.settings().text("interpolation", "") == "bilinear") {
    const auto interpolate = [=](X x) {
      return image.from_torch(
          at::upsample_bilinear2d(image.to_torch(x), extent, /*align_corners=*/false));
    };
    return layer.map(interpolate, layer.input());
  }
  layer.settings().allow_only("interpolation", {R"("nearest")"});
  // Each axis gets another after it, along which its cells repeat.
  Shape apart;
  Shape repeated;
  for (int64_t axis = 0; axis < rank; ++axis) {
    apart.insert(apart.end(), {image.extent()[axis], 1});
    repeated.insert(repeated.end(), {image.extent()[axis], factors[axis]});
  }
  const auto repeat = [=](X x) {
    const auto shape = [&](const Shape& sizes) {
      return batched(x.size(0), image.shape_of(sizes, image.channels()));
    };
    return x.reshape(shape(apart)).expand(shape(repeated)).reshape(shape(extent));
  };
  return layer.map(repeat, layer.input());
}

ValueId masking(LayerBuilder& layer) {
  const double padding = layer.settings().number("mask_value", 0);
  const ValueId mask =
      layer.map([=](X x) { return x.ne(padding).any(-1).to(at::kFloat); }, layer.input(1));
  layer.set_mask(mask);
  return layer.combine(
      [](const Tensors& x) { return x[0].masked_fill(x[1].eq(0).unsqueeze(-1), 0); },
      {layer.input(), mask});
}

}  // namespace

ValueId emit_reshape(LayerBuilder& layer, const Shape& target) {
  const Shape from = layer.shape(layer.input());
  Shape shape = target;
  const auto open = std::ranges::find(shape, kAnySize);
  if (open != shape.end()) *open = 1;
  const bool valid = std::ranges::all_of(shape, [](int64_t size) { return size > 0; });
  if (valid && open != shape.end()) *open = element_count(from) / element_count(shape);
  if (!valid || element_count(shape) != element_count(from)) {
    throw layer.error(
        fmt::format("it cannot reshape {} to {}", format_shape(from), format_shape(target)));
  }
  const bool keeps_steps = !from.empty() && !shape.empty() && from.front() == shape.front();
  const auto reshaped = [=](X x) {
    Shape sizes = batched(x.size(0), shape);
    if (keeps_steps) sizes[1] = x.size(1);  // which a short batch has fewer of
    return x.reshape(sizes);
  };
  return layer.map(reshaped, layer.input());
}

Kinds reshaping() {
  Kinds kinds{
      {"Flatten", flatten},
      {"Identity", [](LayerBuilder& layer) { return layer.input(); }, Masks::keep},
      {"Masking", masking, Masks::keep},
      {"Permute", permute},
      {"RepeatVector", repeat_vector},
      {"Reshape", reshape},
  };
  for (const int64_t rank : {1, 2, 3}) {
    const auto name = [&](const char* family) { return fmt::format("{}{}D", family, rank); };
    kinds.push_back(
        {name("ZeroPadding"), [=](LayerBuilder& layer) { return pad(layer, rank, "padding", 1); }});
    kinds.push_back(
        {name("Cropping"), [=](LayerBuilder& layer) { return pad(layer, rank, "cropping", -1); }});
    kinds.push_back({name("UpSampling"), [=](LayerBuilder& layer) { return upsample(layer, rank); },
                     Masks::drop, rank == 2 ? "`interpolation` is `nearest` or `bilinear`" : ""});
  }
  return kinds;
}

}  // namespace abreast::engine::layers
