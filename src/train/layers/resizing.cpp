#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/_upsample_nearest_exact2d.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bilinear2d.h>

#include "train/layers/layers.h"
#include "train/layers/window.h"

namespace abreast::engine::layers {
namespace {

// The images have their channels first.
using Resize = std::function<at::Tensor(X images, const Shape& size)>;

at::Tensor bilinear(X images, const Shape& size) {
  return at::upsample_bilinear2d(images, size, /*align_corners=*/false);
}

Resize read_interpolation(Settings& settings) {
  settings.allow_only("interpolation", {R"("bilinear")", R"("bicubic")", R"("nearest")"});
  const std::string kind = settings.text("interpolation", "bilinear");
  return [kind, smooths = settings.flag("antialias", false)](X images, const Shape& size) {
    if (kind == "nearest") return at::_upsample_nearest_exact2d(images, size);
    if (kind == "bilinear")
      return smooths ? at::_upsample_bilinear2d_aa(images, size, false) : bilinear(images, size);
    return smooths ? at::_upsample_bicubic2d_aa(images, size, false)
                   : at::upsample_bicubic2d(images, size, false);
  };
}

// The largest part of an image of this extent that has the proportions of `size`.
Shape in_proportion(const Shape& extent, const Shape& size) {
  return {std::clamp<int64_t>(extent[1] * size[0] / size[1], 1, extent[0]),
          std::clamp<int64_t>(extent[0] * size[1] / size[0], 1, extent[1])};
}

// Takes the middle of each image, and brings that to the size.
ValueId emit_resized(LayerBuilder& layer, const Image& image, const Shape& middle,
                     const Shape& size, const Resize& resize) {
  layer.settings().skip({"bounding_box_format"});  // it is given images alone
  const auto body = [=](const Tensors& x, const Tensors&) {
    at::Tensor part = image.to_torch(x[0]).to(at::kFloat);
    for (const int axis : {0, 1})
      part = part.narrow(2 + axis, (image.extent()[axis] - middle[axis]) / 2, middle[axis]);
    return image.from_torch(middle == size ? part : resize(part, size)).contiguous();
  };
  return layer.compute(body, layer.inputs(), {}, image.shape_of(size, image.channels()));
}

Shape read_size(Settings& settings) {
  return {settings.positive("height"), settings.positive("width")};
}

ValueId center_crop(LayerBuilder& layer) {
  const Image image(layer, 2);
  const Shape size = read_size(layer.settings());
  const bool fits = size[0] <= image.extent()[0] && size[1] <= image.extent()[1];
  return emit_resized(layer, image, fits ? size : in_proportion(image.extent(), size), size,
                      bilinear);
}

ValueId build_resizing(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const Image image(layer, 2);
  const Shape size = read_size(settings);
  settings.allow_only("pad_to_aspect_ratio", {"false"});
  settings.skip({"fill_mode", "fill_value"});  // of that padding
  const bool crops = settings.flag("crop_to_aspect_ratio", false);
  return emit_resized(layer, image, crops ? in_proportion(image.extent(), size) : image.extent(),
                      size, read_interpolation(settings));
}

}  // namespace

Kinds resizing() {
  return {{"CenterCrop", center_crop},
          {"Resizing", build_resizing, Masks::drop,
           "Not `pad_to_aspect_ratio`. The `interpolation` is bilinear, bicubic or nearest."}};
}

}  // namespace abreast::engine::layers
