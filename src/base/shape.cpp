#include "base/shape.h"

#include "base/error.h"
#include "base/limits.h"

namespace abreast::engine {

int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > limits::kElements) {
      throw bad_input("no array can have the shape {}", format_shape(shape));
    }
  }
  return count;
}

Shape batched(int64_t samples, Shape sample) {
  sample.insert(sample.begin(), samples);
  return sample;
}

std::string format_shape(std::span<const int64_t> shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape)
    sizes.push_back(size == kAnySize ? "None" : std::to_string(size));
  return fmt::format("({}{})", fmt::join(sizes, ", "), sizes.size() == 1 ? "," : "");
}

}  // namespace abreast::engine
