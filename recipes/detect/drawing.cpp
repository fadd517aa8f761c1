#include "detect/drawing.h"

#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <stb_easy_font.h>
#include <utf8.h>

#include <numbers>

namespace recipes::detect {
namespace {

// Successive classes get hues a golden angle apart, all dark enough for white text.
at::Tensor colour_of(int64_t index) {
  const double angle = static_cast<double>(index) * 2 * std::numbers::pi / (std::numbers::phi + 1);
  const at::Tensor channels = at::tensor({0.0, 2.0, 4.0}).mul(std::numbers::pi / 3);
  return channels.sub(angle).cos().mul(100).add(100).to(at::kByte);
}

void fill(const at::Tensor& pixels, const Box& box, const at::Tensor& colour) {
  const auto whole = [](double place) { return std::max<int64_t>(0, std::llround(place)); };
  pixels.slice(0, whole(box.top), whole(box.bottom))
      .slice(1, whole(box.left), whole(box.right))
      .copy_(colour);
}

void write_label(const at::Tensor& pixels, const std::string& label, const Box& above, double scale,
                 const at::Tensor& colour) {
  struct Corner {
    float x, y, z;
    uint32_t colour;
  };
  std::string text;
  for (const char32_t c : utf8::utf8to32(label))
    text += c >= ' ' && c <= '~' ? static_cast<char>(c) : '?';
  std::vector<Corner> corners(text.size() * 64);
  const int64_t strokes = stb_easy_font_print(2, 2, text.data(), nullptr, corners.data(),
                                              static_cast<int>(corners.size() * sizeof(Corner)));
  const double top = std::max(0.0, above.top - 12 * scale);
  const auto placed = [&](const Box& box) {
    return Box{above.left + box.left * scale, top + box.top * scale, above.left + box.right * scale,
               top + box.bottom * scale};
  };
  fill(pixels, placed(Size{stb_easy_font_width(text.data()) + 3, 12}.box()), colour);
  const at::Tensor white = colour.new_full({3}, 255);
  for (int64_t i = 0; i < 4 * strokes; i += 4)
    fill(pixels, placed({corners[i].x, corners[i].y, corners[i + 2].x, corners[i + 2].y}), white);
}

}  // namespace

void draw(const at::Tensor& pixels, const Detection& detection, int64_t class_index) {
  const double scale =
      std::ceil(static_cast<double>(std::max(pixels.size(0), pixels.size(1))) / 800);
  const double line = 2 * scale;
  const at::Tensor colour = colour_of(class_index);
  const auto [left, top, right, bottom] = detection.box;
  for (const Box& side :
       {Box{left, top, right, top + line}, Box{left, bottom - line, right, bottom},
        Box{left, top, left + line, bottom}, Box{right - line, top, right, bottom}})
    fill(pixels, side, colour);
  write_label(pixels, fmt::format("{} {:.2f}", detection.name, detection.score), detection.box,
              scale, colour);
}

}  // namespace recipes::detect
