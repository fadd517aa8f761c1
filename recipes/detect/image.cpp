#include "detect/image.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <libexif/exif-data.h>
#include <stb_image.h>
#include <turbojpeg.h>

namespace recipes::detect {
namespace {

using Bytes = std::span<const unsigned char>;
using Codec = std::unique_ptr<void, int (*)(tjhandle)>;

Orientation orientation_in(Bytes jpeg) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> exif(
      exif_data_new_from_data(jpeg.data(), jpeg.size()), exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return {};
  const int code = exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
  return {.transposes = code >= 5 && code <= 8,
          .flips_columns = code == 2 || code == 3 || code == 6 || code == 7,
          .flips_rows = code == 3 || code == 4 || code == 7 || code == 8};
}

void check_size(int width, int height) {
  constexpr int64_t kMaxPixels = 1 << 28;
  if (int64_t{width} * height > kMaxPixels)
    throw bad_input("{}x{} pixels are too many", width, height);
}

// CMYK JPEGs store inverted values, so each colour channel is multiplied by the K channel.
at::Tensor cmyk_to_rgb(const at::Tensor& cmyk) {
  return cmyk.narrow(2, 0, 3)
      .to(at::kInt)
      .mul(cmyk.narrow(2, 3, 1))
      .div(255, "floor")
      .to(at::kByte);
}

Image decode_jpeg(Bytes bytes, std::optional<Size> min_size) {
  const Codec codec(tjInitDecompress(), tjDestroy);
  const auto check = [&](int status) {
    // libjpeg recovers from some damage with only a warning, and that is accepted. A truncated file
    // is still an error, because its missing rows would be filled with grey.
    const std::string_view reason = status == 0 ? "" : tjGetErrorStr2(codec.get());
    if (status != 0 && (tjGetErrorCode(codec.get()) != TJERR_WARNING ||
                        reason.find("remature end") != std::string::npos))
      throw BadInput(std::string(reason));
  };
  int width = 0;
  int height = 0;
  int sampling = 0;
  int colours = 0;
  check(tjDecompressHeader3(codec.get(), bytes.data(), bytes.size(), &width, &height, &sampling,
                            &colours));
  if (width < 1 || height < 1) throw bad_input("its header is damaged");
  check_size(width, height);
  Image image{.size = {width, height}, .orientation = orientation_in(bytes)};
  if (image.orientation.transposes) image.size = image.size.transposed();
  int divisor = 1;
  while (min_size && divisor < 8 && image.size.width >= 2 * min_size->width * divisor &&
         image.size.height >= 2 * min_size->height * divisor)
    divisor *= 2;
  width = (width + divisor - 1) / divisor;
  height = (height + divisor - 1) / divisor;

  const bool is_cmyk = colours == TJCS_CMYK || colours == TJCS_YCCK;
  at::Tensor pixels = at::empty({height, width, is_cmyk ? 4 : 3}, at::kByte);
  check(tjDecompress2(codec.get(), bytes.data(), bytes.size(), pixels.data_ptr<uint8_t>(), width, 0,
                      height, is_cmyk ? TJPF_CMYK : TJPF_RGB, 0));
  if (is_cmyk) pixels = cmyk_to_rgb(pixels);
  if (image.orientation.transposes) pixels = pixels.transpose(0, 1);
  if (image.orientation.flips_columns) pixels = pixels.flip(1);
  if (image.orientation.flips_rows) pixels = pixels.flip(0);
  image.pixels = pixels.contiguous();
  return image;
}

Image decode_other(Bytes bytes) {
  const auto count = static_cast<int>(std::min<size_t>(bytes.size(), INT_MAX));
  int width = 0;
  int height = 0;
  if (stbi_info_from_memory(bytes.data(), count, &width, &height, nullptr) != 0)
    check_size(width, height);
  stbi_uc* pixels = stbi_load_from_memory(bytes.data(), count, &width, &height, nullptr, 3);
  if (pixels == nullptr) throw bad_input("it is damaged");
  return {
      at::from_blob(pixels, {height, width, 3}, stbi_image_free, at::kByte), {width, height}, {}};
}

}  // namespace

Box Orientation::upright(Box stored, Size size) const {
  const Box whole = size.box();
  Box box = transposes ? Box{stored.top, stored.left, stored.bottom, stored.right} : stored;
  if (flips_columns) box = {whole.right - box.right, box.top, whole.right - box.left, box.bottom};
  if (flips_rows) box = {box.left, whole.bottom - box.bottom, box.right, whole.bottom - box.top};
  return box;
}

Image read_image(const Path& path, std::optional<Size> min_size) {
  const std::string text = read_file(path);
  const Bytes bytes(reinterpret_cast<const unsigned char*>(text.data()), text.size());
  try {
    if (text.starts_with("\xFF\xD8")) return decode_jpeg(bytes, min_size);
    if (text.starts_with("\x89PNG") || text.starts_with("BM")) return decode_other(bytes);
    throw BadInput(text.empty() ? "it is empty" : "it is not JPEG, PNG or BMP");
  } catch (const BadInput& fault) {
    throw bad_input("cannot read {}: {}", path.string(), fault.what());
  }
}

bool has_image_extension(const Path& path) {
  const std::string ending = lowercase(path.extension());
  return ending == ".jpg" || ending == ".jpeg" || ending == ".png" || ending == ".bmp";
}

void write_jpeg(const Path& path, const at::Tensor& pixels) {
  constexpr int kQuality = 92;
  const Codec codec(tjInitCompress(), tjDestroy);
  const auto width = static_cast<int>(pixels.size(1));
  const auto height = static_cast<int>(pixels.size(0));
  size_t size = tjBufSize(width, height, TJSAMP_444);
  std::string bytes(size, 0);
  auto* start = reinterpret_cast<unsigned char*>(bytes.data());
  if (tjCompress2(codec.get(), pixels.const_data_ptr<uint8_t>(), width, 0, height, TJPF_RGB, &start,
                  &size, TJSAMP_444, kQuality, TJFLAG_NOREALLOC) != 0)
    throw bad_input("cannot write {}: {}", path.string(), tjGetErrorStr2(codec.get()));
  write_file(path, {bytes.data(), size});
}

}  // namespace recipes::detect
