#include "core/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "base/fields.h"
#include "base/file.h"

namespace abreast::engine {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMostHeaderBytes = 100'000'000;  // the format's own limit

}  // namespace

TensorFile TensorFile::create(int descriptor, std::string name, const std::vector<Tensor>& tensors,
                              const Notes& notes) {
  TensorFile file(descriptor, std::move(name));
  nlohmann::json header = nlohmann::json::object();
  if (!notes.empty()) header["__metadata__"] = file.notes_ = notes;
  int64_t end = 0;
  std::vector<Tensor> aligned = tensors;
  std::ranges::stable_sort(aligned, std::greater(), &Tensor::element_bytes);
  for (const Tensor& tensor : aligned) {
    const auto& [key, shape, is_bytes, element] = tensor;
    const int64_t begin = std::exchange(end, end + element_count(shape) * tensor.element_bytes());
    header[key] = {{"dtype", tensor.type()}, {"shape", shape}, {"data_offsets", {begin, end}}};
    if (!file.places_.emplace(key, Place{shape, tensor.type(), begin}).second) {
      throw internal_error("two tensors are named {}", key);
    }
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), kLengthBytes);
  text.resize(length, ' ');
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  write_at(descriptor, 0, text, file.name_);
  file.header_bytes_ = std::ssize(text);
  if (end > 0) write_at(descriptor, file.header_bytes_ + end - 1, std::string(1, '\0'), file.name_);
  return file;
}

TensorFile TensorFile::open(int descriptor, std::string name) {
  TensorFile file(descriptor, std::move(name));
  int64_t length = 0;
  read_at(descriptor, 0, {reinterpret_cast<char*>(&length), kLengthBytes}, file.name_);
  if (length < 2 || length > kMostHeaderBytes) {
    throw bad_input("{} is not a safetensors file", file.name_);
  }
  std::string text(length, ' ');
  read_at(descriptor, kLengthBytes, text, file.name_);
  file.header_bytes_ = kLengthBytes + length;

  const Json header = parse_json(text, file.name_);
  for (const auto& [key, field] : Field(header, file.name_).entries()) {
    if (key == "__metadata__") {
      for (const auto& [topic, note] : field.entries()) file.notes_[topic] = note.text();
      continue;
    }
    const std::vector<Field> offsets = field["data_offsets"].items();
    if (offsets.size() != 2) throw field["data_offsets"].error("must be two numbers");
    Place& place = file.places_[key];
    place.type = field["dtype"].text();
    place.offset = offsets[0].integer(0, file_size(descriptor));
    for (const Field& size : field["shape"].items()) place.shape.push_back(size.integer(0));
  }
  return file;
}

std::vector<TensorFile::Tensor> TensorFile::tensors() const {
  std::vector<Tensor> all;
  all.reserve(places_.size());
  for (const auto& [name, place] : places_) {
    if (place.type == "F32" || place.type == "U8")
      all.push_back({name, place.shape, place.type == "U8"});
  }
  std::ranges::stable_sort(all, {},
                           [&](const Tensor& tensor) { return places_.at(tensor.name).offset; });
  return all;
}

bool TensorFile::contains(const Tensor& tensor) const {
  const auto place = places_.find(tensor.name);
  return place != places_.end() && place->second.shape == tensor.shape &&
         place->second.type == tensor.type();
}

int64_t TensorFile::offset_of(const Tensor& tensor, int64_t element) const {
  if (!contains(tensor)) {
    throw bad_input("{} has no tensor {} of shape {} in {}", name_, tensor.name,
                    format_shape(tensor.shape), tensor.is_bytes ? tensor.type() : "float32");
  }
  return header_bytes_ + places_.at(tensor.name).offset + element * tensor.element_bytes();
}

void TensorFile::write_bytes(const Tensor& tensor, int64_t first, std::string_view bytes) const {
  write_at(descriptor_, offset_of(tensor, first), bytes, name_);
}

void TensorFile::read_bytes(const Tensor& tensor, int64_t first, std::span<char> bytes) const {
  read_at(descriptor_, offset_of(tensor, first), bytes, name_);
}

std::string TensorFile::read_bytes(const std::string& name) const {
  if (!places_.contains(name)) return "";
  const Tensor tensor{name, places_.at(name).shape, /*is_bytes=*/true};
  std::string bytes(std::min(element_count(tensor.shape), file_size(descriptor_)), '\0');
  read_at(descriptor_, offset_of(tensor, 0), bytes, name_);
  return bytes;
}

void TensorFile::write(const Tensor& tensor, int64_t first, std::span<const float> values) const {
  write_at(descriptor_, offset_of(tensor, first),
           {reinterpret_cast<const char*>(values.data()), values.size_bytes()}, name_);
}

void TensorFile::read(const Tensor& tensor, int64_t first, std::span<float> values) const {
  read_at(descriptor_, offset_of(tensor, first),
          {reinterpret_cast<char*>(values.data()), values.size_bytes()}, name_);
}

}  // namespace abreast::engine
