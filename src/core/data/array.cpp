#include "core/data/array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace abreast::engine {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Half {
  uint16_t bits;

  // NOLINTNEXTLINE(google-explicit-constructor): it stands where the other number types do
  operator float() const {
    const int exponent = (bits >> 10) & 31;
    const auto fraction = static_cast<float>(bits & 1023);
    float magnitude = std::ldexp(fraction + 1024, exponent - 25);
    if (exponent == 0) magnitude = std::ldexp(fraction, -24);
    if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
    return (bits >> 15) != 0 ? -magnitude : magnitude;
  }
};

template <typename T, bool Swapped, typename Number>
void convert(const char* from, int64_t count, Number* to) {
  for (int64_t i = 0; i < count; ++i) {
    std::array<char, sizeof(T)> bytes{};
    std::memcpy(bytes.data(), from + i * sizeof(T), sizeof(T));
    if constexpr (Swapped) std::ranges::reverse(bytes);
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here
    to[i] = static_cast<Number>(std::bit_cast<T>(bytes));
  }
}

template <typename Number>
struct Converter {
  char kind;
  int size;
  void (*little_endian)(const char*, int64_t, Number*);
  void (*big_endian)(const char*, int64_t, Number*);

  template <typename T>
  static constexpr Converter from(char kind) {
    return {kind, sizeof(T), convert<T, false, Number>, convert<T, true, Number>};
  }

  static constexpr auto all() {
    return std::array{from<Half>('f'),       from<float>('f'),    from<double>('f'),
                      from<int8_t>('i'),     from<int16_t>('i'),  from<int32_t>('i'),
                      from<int64_t>('i'),    from<uint8_t>('u'),  from<uint16_t>('u'),
                      from<uint32_t>('u'),   from<uint64_t>('u'), from<uint8_t>('b'),
                      from<long double>('f')};
  }
};

template <typename Number>
constexpr std::array kConverters = Converter<Number>::all();

size_t index_of(ElementType type) {
  const auto is_it = [&](const Converter<float>& candidate) {
    return candidate.kind == type.kind && candidate.size == type.size;
  };
  return std::ranges::find_if(kConverters<float>, is_it) - kConverters<float>.begin();
}

std::vector<int64_t> offsets_in_sample(const ArraySource& source) {
  const Shape& shape = source.shape;
  std::vector<int64_t> offsets{0};
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    const int64_t stride = element_count(source.column_major ? std::span(shape).first(axis)
                                                             : std::span(shape).subspan(axis + 1));
    Range indices{0, shape[axis]};
    if (source.channel && axis + 1 == shape.size())
      indices = {*source.channel, *source.channel + 1};
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t i = indices.begin; i < indices.end; ++i) longer.push_back(offset + i * stride);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

}  // namespace

bool ElementType::is_supported() const {
  return index_of(*this) < kConverters<float>.size();
}

std::string ElementType::name() const {
  if (kind == 'b') return "bool";
  const std::string integer = kind == 'u' ? "uint" : "int";
  return (kind == 'f' ? "float" : integer) + std::to_string(8 * size);
}

Array::Array(ArraySource source)
    : source_(std::move(source)),
      mapping_(source_.descriptor),
      sample_size_(element_count(source_.sample_shape())),
      type_index_(index_of(source_.type)),
      sample_stride_(source_.column_major ? 1
                                          : element_count(std::span(source_.shape).subspan(1))) {
  if (source_.column_major || source_.channel) scattered_ = offsets_in_sample(source_);
}

template <typename Number>
void Array::read(int64_t sample, Number* out) const {
  const Converter<Number>& converter = kConverters<Number>[type_index_];
  const auto convert = source_.type.big_endian ? converter.big_endian : converter.little_endian;
  const int64_t size = source_.type.size;
  const char* first = mapping_.data() + source_.offset + sample * sample_stride_ * size;
  if (scattered_.empty()) convert(first, sample_size_, out);
  for (const int64_t offset : scattered_) convert(first + offset * size, 1, out++);
}

int64_t SeriesSource::samples() const {
  int64_t count = 0;
  for (const ArraySource& part : parts) count += part.samples();
  return count;
}

void SeriesSource::check_parts() const {
  for (const ArraySource& part : parts) {
    if (part.sample_shape() == sample_shape()) continue;
    throw bad_input("{} has samples of shape {}, but {} has {}", part.name,
                    format_shape(part.sample_shape()), parts.front().name,
                    format_shape(sample_shape()));
  }
}

Series::Series(SeriesSource source) : source_(std::move(source)) {
  int64_t start = 0;
  for (const ArraySource& part : source_.parts) {
    arrays_.emplace_back(part);
    starts_.push_back(std::exchange(start, start + part.samples()));
  }
}

template <typename Number>
void Series::read(int64_t sample, Number* out) const {
  const auto part = std::ranges::upper_bound(starts_, sample) - starts_.begin() - 1;
  arrays_[part].read(sample - starts_[part], out);
}

template void Array::read(int64_t, float*) const;
template void Series::read(int64_t, float*) const;
template void Series::read(int64_t, double*) const;
template void Series::read(int64_t, int64_t*) const;

int64_t count_of(const Samples& samples) {
  int64_t count = 0;
  for (const Range run : samples) count += run.size();
  return count;
}

}  // namespace abreast::engine
