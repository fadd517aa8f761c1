#include "detect/framing.h"

#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/full.h>

#include "detect/picture.h"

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

Box place_of(const Framing& framing) {
  const Box corner = Size{framing.left, framing.top}.box();
  const Box extent = framing.scaled.box();
  return {corner.right, corner.bottom, corner.right + extent.right, corner.bottom + extent.bottom};
}

// Hue turns a colour about the axis of greys, and saturation scales its distance from that axis.
// So a channel takes these parts of itself, of the next one, and of the one after.
std::array<float, 3> colour_mix(const Framing& framing) {
  std::array<float, 3> parts{};
  for (int i = 0; i < 3; ++i) {
    const double turned = std::cos(2 * std::numbers::pi * (framing.hue + i / 3.0));
    parts[i] =
        static_cast<float>(framing.exposure * (1 + 2 * framing.saturation * turned) / 3 / 255);
  }
  return parts;
}

}  // namespace

Framing Framing::letterbox(Size picture, Size canvas) {
  const double scale = std::min(canvas.box().right / picture.box().right,
                                canvas.box().bottom / picture.box().bottom);
  const Size scaled = times(picture, scale, scale);
  return {picture, canvas, scaled, (canvas.width - scaled.width) / 2,
          (canvas.height - scaled.height) / 2};
}

Framing Framing::augmented(Size picture, Size canvas, Dice dice) {
  Framing framing = letterbox(picture, canvas);
  const double scale = dice.factor(1.3);
  const double stretch = dice.factor(1.1);
  framing.scaled = times(framing.scaled, scale * stretch, scale / stretch);
  const auto somewhere = [&](int64_t room) {
    return std::min<int64_t>(0, room) + dice.below(std::abs(room) + 1);
  };
  framing.left = somewhere(canvas.width - framing.scaled.width);
  framing.top = somewhere(canvas.height - framing.scaled.height);
  framing.mirrors = dice.below(2) == 1;
  framing.hue = dice.between(-0.05, 0.05);
  framing.saturation = dice.factor(1.5);
  framing.exposure = dice.factor(1.3);
  return framing;
}

Box Framing::to_canvas(const Box& box) const {
  return mapped(Orientation{.flips_columns = mirrors}.upright(box, picture), picture.box(),
                place_of(*this));
}

Box Framing::to_picture(const Box& box) const {
  return Orientation{.flips_columns = mirrors}.upright(mapped(box, place_of(*this), picture.box()),
                                                       picture);
}

at::Tensor Framing::paint(const Path& path) const {
  const Picture read = read_picture(path, scaled);
  if (read.size != picture) throw bad_input("{} has changed since the job began", path.string());
  const at::Tensor resized =
      at::_upsample_bilinear2d_aa(read.pixels.unsqueeze(0).permute({0, 3, 1, 2}),
                                  {scaled.height, scaled.width}, /*align_corners=*/false);
  const at::Tensor bytes = resized[0].permute({1, 2, 0});
  const at::Tensor painted = at::full({canvas.height, canvas.width, 3}, 0.5F);
  const auto from = bytes.accessor<uint8_t, 3>();
  auto to = painted.accessor<float, 3>();
  const std::array<float, 3> parts = colour_mix(*this);
  for (int64_t y = std::max<int64_t>(0, top); y < std::min(canvas.height, top + scaled.height);
       ++y) {
    for (int64_t x = std::max<int64_t>(0, left); x < std::min(canvas.width, left + scaled.width);
         ++x) {
      const auto pixel = from[y - top][mirrors ? scaled.width - 1 - (x - left) : x - left];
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
  return painted;
}

}  // namespace recipes::detect
