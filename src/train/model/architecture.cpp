#include "train/model/architecture.h"

#include <algorithm>

#include "base/text.h"

namespace abreast::engine {

void Architecture::apply_precision(const ModelConfig& config) {
  for (Node& node : graph.nodes) node.precision = config.precision.value_or(node.precision);
  graph.has_half_gradients = config.has_half_gradients;
}

Shape fit_input(const Shape& expected, const InputData& data) {
  Shape shape = data.shape;
  if (data.is_flat && std::ranges::count(expected, kAnySize) < 2) {
    shape = expected;
    const auto open = std::ranges::find(shape, kAnySize);
    if (open != shape.end()) *open = 1;
    if (open != shape.end()) *open = data.shape[0] / std::max<int64_t>(1, element_count(shape));
    if (element_count(shape) == data.shape[0]) return shape;
    throw bad_input("{} has {} for each sample, but the model takes {}", data.name,
                    format_count(data.shape[0], "value"), format_shape(expected))
        .with_hint(
            "name the labels' column with --label, and any that are not inputs with "
            "--skip-columns");
  }
  if (shape.size() + 1 == expected.size()) shape.push_back(1);
  if (shape.size() == expected.size() + 1 && shape.back() == 1) shape.pop_back();
  const auto fits = [](int64_t want, int64_t size) { return want == kAnySize || want == size; };
  if (std::ranges::equal(expected, shape, fits)) return shape;
  throw bad_input("{} has samples of shape {}, but the model takes {}", data.name,
                  format_shape(data.shape), format_shape(expected));
}

}  // namespace abreast::engine
