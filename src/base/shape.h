#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace abreast::engine {

using Shape = std::vector<int64_t>;

// A size that the data will decide.
inline constexpr int64_t kAnySize = -1;

// Throws if the product is beyond any machine's memory.
int64_t element_count(std::span<const int64_t> shape);

// The shape of this many samples.
Shape batched(int64_t samples, Shape sample);

// As NumPy and Keras print it: "(14, 1)", "(3,)", "(None, 8)".
std::string format_shape(std::span<const int64_t> shape);

// The half-open run of indices [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return begin == end; }
  bool contains(int64_t index) const { return begin <= index && index < end; }
  bool operator==(const Range&) const = default;
};

// Empty, with some position, if they do not meet.
constexpr Range intersection(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {.begin = begin, .end = std::max(begin, std::min(a.end, b.end))};
}

// The last number from `first` to `last` for which `holds` is true, or first - 1 if there is none.
// It must be true up to some number, and false from there on.
template <typename Predicate>
int64_t last_that(int64_t first, int64_t last, const Predicate& holds) {
  int64_t good = first - 1;
  while (good < last) {
    const int64_t middle = good + (last - good + 1) / 2;
    holds(middle) ? good = middle : last = middle - 1;
  }
  return good;
}

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor > 0 ? 1 : 0);
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

// Part `index` of [0, total), cut into `parts` runs whose sizes differ by one at most.
constexpr Range even_part(int64_t total, int64_t parts, int64_t index) {
  return {.begin = divide_up(total * index, parts), .end = divide_up(total * (index + 1), parts)};
}

}  // namespace abreast::engine
