#include "train/loops/predictions.h"

#include <ATen/ops/from_blob.h>

#include "core/data/npy.h"
#include "train/checkpoint/checkpoint.h"

namespace abreast::engine {

std::vector<Range> prediction_places(const Graph& graph, int64_t samples) {
  std::vector<Range> places;
  for (const ValueId output : graph.outputs) {
    const int64_t begin = places.empty() ? 0 : places.back().end;
    const int64_t header = std::ssize(npy_header(batched(samples, graph.values[output])));
    places.push_back(
        {begin,
         begin + header + samples * element_count(graph.values[output]) * int64_t{sizeof(float)}});
  }
  return places;
}

Predictions::Predictions(ModelPart& model, SharedFile file, int64_t samples)
    : model_(model), file_(std::move(file)), is_collected_(file_.descriptor < 0) {
  const Worker& worker = model.worker();
  const Graph& graph = model.graph();
  if (is_collected_ && worker.id == worker.leader) {
    staging_file_ = open_staging_file(worker.ask_for_staging_file({}));
    file_.descriptor = staging_file_.get();
  }
  for (const Range place : prediction_places(graph, samples)) {
    const Shape& shape = graph.values[graph.outputs[outputs_.size()]];
    const std::string header = npy_header(batched(samples, shape));
    outputs_.push_back({place.begin + std::ssize(header), element_count(shape)});
    if (worker.id == worker.leader) write_at(file_.descriptor, place.begin, header, file_.name);
  }
}

void Predictions::write(const Output& output, int64_t first_value, const at::Tensor& values) const {
  write_at(
      file_.descriptor,
      output.first_byte + (rows_done_ * output.row_values + first_value) * int64_t{sizeof(float)},
      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()}, file_.name);
}

void Predictions::add(const Executor::Part& part) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const at::Tensor rows = part.outputs[i].to(at::kFloat).contiguous().cpu();
    if (rows.numel() != part.positions.size() * outputs_[i].row_values)
      throw bad_input("the samples' predictions differ in shape, so they make no array");
    const int64_t first = part.positions.begin * outputs_[i].row_values;
    if (is_collected_) {
      outputs_[i].batch.resize(std::max<size_t>(outputs_[i].batch.size(), first + rows.numel()));
      std::copy_n(rows.const_data_ptr<float>(), rows.numel(), outputs_[i].batch.begin() + first);
    } else {
      write(outputs_[i], first, rows);
    }
  }
}

void Predictions::end_batch(int64_t size) {
  constexpr int64_t kChunkValues = 1 << 16;
  for (Output& output : outputs_) {
    const int64_t count = is_collected_ ? size * output.row_values : 0;
    output.batch.resize(count);
    for (int64_t done = 0; done < count; done += kChunkValues) {
      const at::Tensor chunk =
          at::from_blob(&output.batch[done], {std::min(kChunkValues, count - done)})
              .to(model_.worker().device);
      model_.peers().all_reduce(chunk).wait();
      if (staging_file_.is_open()) write(output, done, chunk.cpu());
    }
    std::ranges::fill(output.batch, 0);
  }
  rows_done_ += size;
}

void Predictions::finish() {
  staging_file_ = Descriptor();
  if (is_collected_) model_.worker().announce(Saved{});
}

}  // namespace abreast::engine
