#include "train/data/conform.h"

#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include "base/text.h"
#include "runtime/executor/elements.h"
#include "train/data/dataset.h"

namespace abreast::engine {
namespace {

Shape sample_shape(const at::Tensor& samples) {
  return samples.sizes().slice(1).vec();
}

at::ScalarType type_for(const SeriesSource& series, bool is_label) {
  const ElementType stored = series.parts.front().type;
  if (is_label && (series.may_name_classes || stored.kind == 'i' || stored.kind == 'u'))
    return at::kLong;
  at::ScalarType type = is_label ? at::kFloat : type_named(stored.name());
  for (const ArraySource& part : series.parts)
    type = at::promoteTypes(type, type_named(part.type.name()));
  return type;
}

void check_count(const Tensors& given, size_t wanted, std::string_view noun) {
  if (given.size() == wanted) return;
  throw bad_input("the data has {}, but the model takes {}", format_count(std::ssize(given), noun),
                  wanted);
}

void conform_targets(Targets& targets, const Objective& objective) {
  const std::vector<Head>& heads = objective.heads();
  if (objective.is_reported()) return;
  if (objective.has_user_loss()) {
    if (!targets.weights.empty())
      throw bad_input("sample weights need a loss that is given by name");
    targets.weights.resize(heads.size());
    return;
  }
  check_count(targets.labels, heads.size(), "label");
  // As in Keras, one array of weights serves every output.
  if (targets.weights.size() < 2)
    targets.weights.resize(heads.size(),
                           targets.weights.empty() ? at::Tensor() : targets.weights[0]);
  check_count(targets.weights, heads.size(), "sample weight");
  for (size_t i = 0; i < heads.size(); ++i) {
    at::Tensor& labels = targets.labels[i] = targets.labels[i].to(at::kFloat).contiguous();
    heads[i].check_label_shape(sample_shape(labels), "the data");
    const int64_t width = labels.numel() / labels.size(0);
    for (int64_t row = 0; row < labels.size(0); ++row) {
      heads[i].check_labels(
          {labels.const_data_ptr<float>() + row * width, static_cast<size_t>(width)}, row,
          "a part of a batch");
    }
    at::Tensor& weights = targets.weights[i];
    if (weights.defined())
      weights = weights.to(at::kFloat)
                    .reshape(batched(-1, heads[i].fit_weights(sample_shape(weights), "the data")));
  }
}

// Pads them with zeros to the batch's length, and adds the mask.
void pad_sequences(Tensors& inputs, const Graph& graph, const std::vector<int64_t>& lengths,
                   int64_t length) {
  check_count(inputs, graph.inputs.size() - 1, "input");
  const auto [shortest, longest] = std::ranges::minmax(lengths);
  if (shortest < 1 || length > graph.sequences.most_steps) {
    throw bad_input("a sample has {}, and the model takes from 1 to {}",
                    format_count(shortest < 1 ? shortest : length, "step"),
                    graph.sequences.most_steps);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!graph.sequences.values.contains(graph.inputs[i])) continue;
    if (inputs[i].dim() < 2 || inputs[i].size(1) < longest) {
      throw bad_input("the data gave the shape {} for samples of up to {}",
                      format_shape(inputs[i].sizes().vec()), format_count(longest, "step"));
    }
    Shape shape = inputs[i].sizes().vec();
    shape[1] = length;
    const at::Tensor given = std::exchange(inputs[i], inputs[i].new_zeros(shape));
    for (int64_t row = 0; row < shape[0]; ++row)
      inputs[i][row].narrow(0, 0, lengths[row]).copy_(given[row].narrow(0, 0, lengths[row]));
  }
  inputs.push_back(at::arange(length).lt(at::tensor(lengths).unsqueeze(1)));
}

}  // namespace

Batch example_of(const DataSource& files) {
  Dataset data{.weights = std::vector<std::optional<Feed>>(files.labels.size()),
               .samples = files.samples};
  for (const SeriesSource& x : files.inputs)
    data.inputs.push_back(
        {.series = Series(x), .shape = x.sample_shape(), .type = type_for(x, false)});
  for (const SeriesSource& y : files.labels)
    data.labels.push_back(
        {.series = Series(y), .shape = y.sample_shape(), .type = type_for(y, true)});
  return source_of(std::move(data)).example();
}

void name_inputs(const std::optional<DataSource>& files, Architecture& architecture) {
  for (size_t i = 0; i < architecture.graph.inputs.size(); ++i) {
    const bool has_key = files && !files->inputs.at(i).key.empty();
    architecture.inputs.push_back({has_key ? files->inputs[i].key : fmt::format("input_{}", i)});
  }
}

std::vector<InputData> describe_inputs(const Batch& example) {
  std::vector<InputData> inputs;
  inputs.reserve(example.inputs.size());
  for (const at::Tensor& input : example.inputs) {
    inputs.push_back(
        {.name = "the data", .shape = sample_shape(input), .type = input.scalar_type()});
  }
  return inputs;
}

void describe_labels(const Batch& example, std::vector<HeadSpec>& heads) {
  const Tensors& labels = example.targets.labels;
  if (labels.size() < heads.size()) check_count(labels, heads.size(), "label");
  for (size_t i = 0; i < heads.size(); ++i) heads[i].label_shape = sample_shape(labels[i]);
}

Source split_off(Source& source, double fraction) {
  if (source.batch)
    throw bad_input("--validation-split cannot divide data that comes in batches")
        .with_hint("give validation data of its own");
  const int64_t count = count_of(source.samples);
  const auto kept = static_cast<int64_t>(std::floor(static_cast<double>(count) * (1 - fraction)));
  if (kept == 0 || kept == count)
    throw bad_input("--validation-split {} leaves one side of {} empty", fraction,
                    format_count(count, "sample"));
  Source held_out = source;
  source.samples = {{0, kept}};
  held_out.samples = {{kept, count}};
  return held_out;
}

void conform_inputs(Tensors& inputs, const Graph& graph, int64_t length) {
  check_count(inputs, graph.inputs.size(), "input");
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueId input = graph.inputs[i];
    const bool is_open = std::ranges::all_of(graph.nodes, [&](const Node& node) {
      return node.operation->has_open_shapes() || std::ranges::count(node.inputs, input) == 0;
    });
    inputs[i] = inputs[i].to(type_of(graph, input));
    if (is_open) continue;
    const InputData data{.name = "the data", .shape = sample_shape(inputs[i])};
    inputs[i] = inputs[i].reshape(batched(-1, fit_input(graph.shape_at(input, length), data)));
  }
}

void conform(Source& source, const Graph& graph, const Objective* objective) {
  if (graph.sequences.values.empty() == static_cast<bool>(source.length_of))
    throw bad_input("a model's sequence() and its data's lengths go together");
  source.length_multiple = graph.sequences.multiple;
  const auto conformed = [&graph, objective](Batch batch, int64_t length = 0) {
    conform_inputs(batch.inputs, graph, length);
    if (objective != nullptr) conform_targets(batch.targets, *objective);
    return batch;
  };
  if (source.batch) {
    source.batch = [=, batch = source.batch](int64_t epoch, int64_t index) {
      return conformed(batch(epoch, index));
    };
  } else {
    source.fetch = [=, &graph, fetch = source.fetch,
                    length_of = source.length_of](const Source::Request& request) {
      Batch batch = fetch(request);
      if (length_of) {
        std::vector<int64_t> lengths = request.samples;
        for (int64_t& sample : lengths) sample = length_of(sample, request.random);
        pad_sequences(batch.inputs, graph, lengths, request.length);
      }
      return conformed(std::move(batch), request.length);
    };
  }
}

int64_t count_samples(const Source& source, Heartbeat& heartbeat) {
  int64_t count = 0;
  for (int64_t index = 0; index < source.batches; ++index, heartbeat.tick())
    count += source.batch(0, index).inputs.front().size(0);
  return count;
}

double mean_fullness(const Source& source, const Graph& graph) {
  if (!source.length_of) return 1;
  int64_t steps = 0;
  for (const Range run : source.samples) {
    for (int64_t sample = run.begin; sample < run.end; ++sample)
      steps += source.length_of(sample, {});
  }
  return static_cast<double>(steps) /
         static_cast<double>(count_of(source.samples) * graph.sequences.most_steps);
}

}  // namespace abreast::engine
