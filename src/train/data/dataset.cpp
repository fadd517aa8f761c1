#include "train/data/dataset.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace abreast::engine {
namespace {

template <typename Number, typename Reader>
at::Tensor read_rows(const Feed& feed, const Reader& reader, const Source::Request& request) {
  const auto options = at::dtype(c10::CppTypeToScalarType<Number>::value);
  const at::Tensor rows = at::empty(batched(std::ssize(request.samples), feed.shape),
                                    options.pinned_memory(request.pins));
  auto* row = rows.data_ptr<Number>();
  const int64_t width = element_count(feed.shape);
  for (const int64_t sample : request.samples) reader.read(sample, std::exchange(row, row + width));
  return rows.to(feed.type);
}

Batch read_portion(const Dataset& data, const Source::Request& request) {
  // float32 holds every value of the other types.
  const auto read = [&](const Feed& feed) {
    if (feed.type == at::kDouble) return read_rows<double>(feed, feed.series, request);
    if (feed.type == at::kLong || feed.type == at::kInt)
      return read_rows<int64_t>(feed, feed.series, request);
    return read_rows<float>(feed, feed, request);
  };
  Batch batch;
  if (request.slice.inputs)
    std::ranges::transform(data.inputs, std::back_inserter(batch.inputs), read);
  for (size_t head = 0; request.slice.labels && head < data.labels.size(); ++head) {
    batch.targets.labels.push_back(read(data.labels[head]));
    batch.targets.weights.push_back(data.weights[head] ? read(*data.weights[head]) : at::Tensor());
  }
  return batch;
}

}  // namespace

void Feed::read(int64_t sample, float* out) const {
  series.read(sample, out);
  if (classes.empty()) return;
  const int64_t width = is_one_hot ? shape.back() : 1;
  // From the end, because one-hot rows take more room than the labels that they replace.
  for (int64_t i = series.sample_size(); i-- > 0;) {
    const int64_t number = classes.at(out[i]);
    std::fill_n(out + i * width, width, 0);
    is_one_hot ? out[i * width + number] = 1 : out[i] = static_cast<float>(number);
  }
}

Source source_of(Dataset data) {
  Source source{.samples = data.samples, .allows_threads = true};
  source.fetch = [shared = std::make_shared<Dataset>(std::move(data))](
                     const Source::Request& request) { return read_portion(*shared, request); };
  return source;
}

}  // namespace abreast::engine
