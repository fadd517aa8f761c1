#include "detect/preprocessing.h"

#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/full.h>

#include "detect/image.h"

namespace recipes::detect {
namespace {

Size times(Size size, double across, double down) {
  const Box box = size.box();
  return {std::max<int64_t>(1, std::llround(box.right * across)),
          std::max<int64_t>(1, std::llround(box.bottom * down))};
}

Box mapped(const Box& box, const Box& from, const Box& to) {
  const auto x = [&](double value) {
    return to.left + (value - from.left) * to.width() / from.width();
  };
  const auto y = [&](double value) {
    return to.top + (value - from.top) * to.height() / from.height();
  };
  return {x(box.left), y(box.top), x(box.right), y(box.bottom)};
}

Box place_of(const ImageTransform& transform) {
  const Box corner = Size{transform.left, transform.top}.box();
  const Box extent = transform.scaled.box();
  return {corner.right, corner.bottom, corner.right + extent.right, corner.bottom + extent.bottom};
}

// A hue shift rotates a colour about the grey axis, and saturation scales its distance from that
// axis. Each output channel is therefore a weighted sum of the same input channel, the next one,
// and the one after that. This returns the three weights.
std::array<float, 3> colour_mix(const ImageTransform& transform) {
  std::array<float, 3> parts{};
  for (int i = 0; i < 3; ++i) {
    const double cosine = std::cos(2 * std::numbers::pi * (transform.hue + i / 3.0));
    parts[i] =
        static_cast<float>(transform.exposure * (1 + 2 * transform.saturation * cosine) / 3 / 255);
  }
  return parts;
}

}  // namespace

ImageTransform ImageTransform::letterbox(Size image, Size canvas) {
  const double scale =
      std::min(canvas.box().right / image.box().right, canvas.box().bottom / image.box().bottom);
  const Size scaled = times(image, scale, scale);
  return {image, canvas, scaled, (canvas.width - scaled.width) / 2,
          (canvas.height - scaled.height) / 2};
}

ImageTransform ImageTransform::augmented(Size image, Size canvas, Rng rng) {
  ImageTransform transform = letterbox(image, canvas);
  const double scale = rng.log_uniform(1.3);
  const double stretch = rng.log_uniform(1.1);
  transform.scaled = times(transform.scaled, scale * stretch, scale / stretch);
  const auto somewhere = [&](int64_t room) {
    return std::min<int64_t>(0, room) + rng.randint(std::abs(room) + 1);
  };
  transform.left = somewhere(canvas.width - transform.scaled.width);
  transform.top = somewhere(canvas.height - transform.scaled.height);
  transform.flips = rng.randint(2) == 1;
  transform.hue = rng.uniform(-0.05, 0.05);
  transform.saturation = rng.log_uniform(1.5);
  transform.exposure = rng.log_uniform(1.3);
  return transform;
}

Box ImageTransform::to_canvas(const Box& box) const {
  return mapped(Orientation{.flips_columns = flips}.upright(box, image), image.box(),
                place_of(*this));
}

Box ImageTransform::to_image(const Box& box) const {
  return Orientation{.flips_columns = flips}.upright(mapped(box, place_of(*this), image.box()),
                                                     image);
}

at::Tensor ImageTransform::apply(const Path& path) const {
  const Image read = read_image(path, scaled);
  if (read.size != image) throw bad_input("{} has changed since the job began", path.string());
  const at::Tensor resized =
      at::_upsample_bilinear2d_aa(read.pixels.unsqueeze(0).permute({0, 3, 1, 2}),
                                  {scaled.height, scaled.width}, /*align_corners=*/false);
  const at::Tensor bytes = resized[0].permute({1, 2, 0});
  const at::Tensor result = at::full({canvas.height, canvas.width, 3}, 0.5F);
  const auto from = bytes.accessor<uint8_t, 3>();
  auto to = result.accessor<float, 3>();
  const std::array<float, 3> parts = colour_mix(*this);
  for (int64_t y = std::max<int64_t>(0, top); y < std::min(canvas.height, top + scaled.height);
       ++y) {
    for (int64_t x = std::max<int64_t>(0, left); x < std::min(canvas.width, left + scaled.width);
         ++x) {
      const auto pixel = from[y - top][flips ? scaled.width - 1 - (x - left) : x - left];
      const auto mix = [&](int a, int b, int c) {
        const auto part = [&](int channel) { return static_cast<float>(pixel[channel]); };
        to[y][x][a] =
            std::clamp(parts[0] * part(a) + parts[1] * part(b) + parts[2] * part(c), 0.0F, 1.0F);
      };
      mix(0, 1, 2);
      mix(1, 2, 0);
      mix(2, 0, 1);
    }
  }
  return result;
}

}  // namespace recipes::detect
