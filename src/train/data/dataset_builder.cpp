#include "train/data/dataset_builder.h"

#include <cmath>

#include "base/text.h"
#include "core/graph/names.h"
#include "runtime/executor/elements.h"

namespace abreast::engine {
namespace {

// Built-in layers compute in float32.
constexpr float kLargestExact = 0x1p24F - 1;

template <typename Items, typename Name>
std::vector<std::string> listed(const Items& items, const Name& name) {
  std::vector<std::string> names(items.size());
  std::ranges::transform(items, names.begin(), name);
  return names;
}

bool are_in_range(const Feed& labels, const Head& head) try {
  std::vector<float> values(labels.series.sample_size());
  for (int64_t sample = 0, end = labels.series.source().samples(); sample < end; ++sample) {
    labels.read(sample, values.data());
    head.check_labels(values, sample, "");
  }
  return true;
} catch (const Error&) {
  return false;
}

InputData as_input(const SeriesSource& x) {
  return {x.key, x.name, x.sample_shape(), x.is_flat, type_named(x.parts.front().type.name())};
}

}  // namespace

std::vector<InputData> describe_inputs(const DataSource& source) {
  std::vector<InputData> inputs(source.inputs.size());
  std::ranges::transform(source.inputs, inputs.begin(), as_input);
  return inputs;
}

template <typename Check>
void DatasetBuilder::check_samples(const Feed& feed, const Samples& samples,
                                   const Check& check) const {
  std::vector<float> values(element_count(feed.shape));
  for (const Range run : samples) {
    for (int64_t sample = run.begin; sample < run.end; ++sample) {
      if (sample % 256 == 0) heartbeat_.enter(Phase::setting_up, "checking the data");
      feed.read(sample, values.data());
      check(values, sample);
    }
  }
}

// The only output's head has no name of its own.
std::vector<std::string> DatasetBuilder::names_of(const std::vector<std::string>& heads) const {
  return architecture_.outputs.size() == 1 ? std::vector{architecture_.outputs[0].name} : heads;
}

void DatasetBuilder::describe_labels(const DataSource& source, std::vector<HeadSpec>& heads) const {
  if (source.labels.empty()) return;
  const auto matches = match_all_ports("--y", "output", listed(source.labels, &SeriesSource::key),
                                       names_of(listed(heads, &HeadSpec::name)));
  for (size_t i = 0; i < heads.size(); ++i) {
    const SeriesSource& labels = source.labels[matches[i]];
    if (!labels.may_name_classes) heads[i].label_shape = labels.sample_shape();
  }
}

// On a GPU a bad index would end in an assertion that names nothing. Keras would round what is not
// whole, where we would not.
void DatasetBuilder::check_input(size_t index, const Feed& feed, const Samples& samples) const {
  const Graph& graph = architecture_.graph;
  const auto check_all = [&](float least, float most, const std::string& taker) {
    check_samples(feed, samples, [&](const std::vector<float>& values, int64_t sample) {
      for (const float value : values) {
        if (value >= least && value <= most && value == std::floor(value)) continue;
        throw bad_input("{} has {} at index {}, but {}", feed.series.source().name, value, sample,
                        taker);
      }
    });
  };
  for (const Node& node : graph.nodes) {
    const std::optional<int64_t> limit = node.operation->index_limit();
    if (!limit || node.inputs != std::vector{graph.inputs[index]}) continue;
    check_all(0, static_cast<float>(*limit - 1),
              fmt::format("layer '{}' takes whole numbers from 0 to {}", node.layers.front(),
                          *limit - 1));
  }
  const auto& [name, type] = architecture_.inputs[index];
  const auto computes_with_it = [&](const Node& node) {
    return node.parameters.empty() && !node.operation->has_open_shapes() &&
           std::ranges::count(node.inputs, graph.inputs[index]) > 0;
  };
  if ((type.ends_with("int32") || type.ends_with("int64")) &&
      std::ranges::any_of(graph.nodes, computes_with_it)) {
    check_all(-kLargestExact, kLargestExact,
              "built-in layers keep all digits only of whole numbers below 2^24; abreast.fit() in "
              "Python keeps those of any");
  }
  const auto has_that_type = [&](const ArraySource& part) {
    return part.type.name() == architecture_.inputs[index].whole_type;
  };
  if (type.empty() || std::ranges::all_of(feed.series.source().parts, has_that_type)) return;
  const std::map<std::string, std::pair<float, float>> ranges{
      {"bool", {0, 1}}, {"uint8", {0, 255}}, {"int8", {-128, 127}}};
  const auto [least, most] = ranges.contains(type) ? ranges.at(type) : std::pair(-0x1p63F, 0x1p63F);
  check_all(least, most, fmt::format("input '{}' takes {}", name, type));
}

Feed DatasetBuilder::open_labels(const SeriesSource& source, const Head& head) {
  Feed feed{Series(source), source.sample_shape()};
  const int64_t count = head.classes() > 0
                            ? head.classes()
                            : classes_to_regress_on(source, head.label_shape(), !classes_.empty());
  const bool is_one_hot =
      head.classes() > 0 ? head.takes_one_hot() : element_count(head.label_shape()) > 1;
  if (count == 0 && !source.first_text.empty()) throw bad_input("{}", source.first_text);
  if (count == 0 && !classes_.empty()) {
    throw bad_input("there is a class list, but the loss is not one over classes");
  }
  if (count == 0 || !source.may_name_classes) return feed;
  if (classes_.empty() && !std::exchange(has_seen_labels_, true)) {
    // Probabilities, and classes with some to ignore, are meant as they stand.
    const bool may_be_as_they_are = source.texts.empty() && !is_one_hot;
    if (may_be_as_they_are && are_in_range(feed, head)) return feed;
    classes_ = infer_classes(feed.series, count);
  }
  if (classes_.empty() && source.texts.empty()) return feed;
  if (std::ssize(classes_) != count) {
    throw bad_input("the class list has {}, but the model tells {} classes apart: {}",
                    classes_.size(), count, list_some(classes_, 30));
  }
  has_coded_ = true;
  feed.classes = code_labels(feed.series, classes_);
  feed.is_one_hot = is_one_hot;
  if (feed.is_one_hot && feed.shape == Shape{1}) feed.shape.clear();
  if (feed.is_one_hot) feed.shape.push_back(count);
  return feed;
}

void DatasetBuilder::open_user_labels(const DataSource& source, const Objective& objective,
                                      Dataset& data) const {
  if ((!source.weights.empty() && !objective.is_reported()) || !classes_.empty())
    throw bad_input("sample weights and class lists need a loss that is given by name");
  for (const SeriesSource& labels : source.labels) {
    const bool has_truths = !labels.has_ordered_texts && are_truths(labels.texts);
    if (!labels.first_text.empty() && !labels.has_ordered_texts && !has_truths) {
      throw bad_input("{}", labels.first_text)
          .with_hint("text labels need a loss such as 'sparse_categorical_crossentropy'");
    }
    const at::ScalarType type = objective.example_labels().at(data.labels.size()).scalar_type();
    Feed& feed = data.labels.emplace_back(
        Feed{.series = Series(labels), .shape = labels.sample_shape(), .type = type});
    if (has_truths) feed.classes = code_labels(feed.series, {"False", "True"});
    std::optional<Feed>& weights = data.weights.emplace_back();
    if (const size_t index = data.weights.size() - 1; index < source.weights.size())
      weights = {Series(source.weights[index]), source.weights[index].sample_shape()};
    if (type != at::kLong) continue;
    check_samples(feed, data.samples, [&](const std::vector<float>& values, int64_t sample) {
      if (std::ranges::all_of(values, [](float y) { return y == std::floor(y); })) return;
      throw bad_input("{} has a label at index {} that is not a whole number", labels.name, sample)
          .with_hint("give the labels as an array of floats, or as a Dataset");
    });
  }
}

Dataset DatasetBuilder::open(const DataSource& source, const Objective* objective,
                             const std::string& prefix) {
  const Graph& graph = architecture_.graph;
  Dataset data{.samples = source.samples};
  for (const size_t match :
       match_all_ports(prefix + "x", "input", listed(source.inputs, &SeriesSource::key),
                       listed(architecture_.inputs, &ModelInput::name))) {
    const size_t index = data.inputs.size();
    const Shape shape =
        fit_input(graph.values[graph.inputs[index]], as_input(source.inputs[match]));
    data.inputs.push_back({.series = Series(source.inputs[match]),
                           .shape = shape,
                           .type = type_of(graph, graph.inputs[index])});
    check_input(index, data.inputs.back(), data.samples);
  }
  if (source.labels.empty() || objective == nullptr) return data;
  if (objective->has_user_loss()) {
    open_user_labels(source, *objective, data);
    return data;
  }

  const std::vector<std::string> names = names_of(listed(objective->heads(), &Head::name));
  const auto labels =
      match_all_ports(prefix + "y", "output", listed(source.labels, &SeriesSource::key), names);
  std::vector<std::string> weight_keys = listed(source.weights, &SeriesSource::key);
  // As in Keras, one array of weights serves every output.
  const auto weights = weight_keys == std::vector<std::string>{""}
                           ? std::vector<std::optional<size_t>>(names.size(), 0)
                           : match_ports(prefix + "sample-weight", "output", weight_keys, names);
  for (size_t i = 0; i < names.size(); ++i) {
    const Head& head = objective->heads()[i];
    const SeriesSource& own = source.labels[labels[i]];
    const Feed& feed = data.labels.emplace_back(open_labels(own, head));
    head.check_label_shape(feed.shape, own.name);
    check_samples(feed, data.samples, [&](const std::vector<float>& values, int64_t sample) {
      head.check_labels(values, sample, own.name);
    });
    data.weights.emplace_back();
    if (!weights[i]) continue;
    const SeriesSource& given = source.weights[*weights[i]];
    const Shape shape = head.fit_weights(given.sample_shape(), given.name);
    data.weights.back() = Feed{Series(given), shape};
    check_samples(
        *data.weights.back(), data.samples, [&](const std::vector<float>& values, int64_t sample) {
          if (std::ranges::all_of(values, [](float weight) { return std::isfinite(weight); }))
            return;
          throw bad_input("{} has a weight that is not finite at index {}", given.name, sample);
        });
  }
  return data;
}

std::vector<double> DatasetBuilder::balanced_weights(const Dataset& data, const Head& head) const {
  std::vector<double> weights(head.classes());
  double total = 0;
  check_samples(data.labels[0], data.samples, [&](const std::vector<float>& labels, int64_t) {
    for (int64_t i = 0; i < std::ssize(labels); ++i) {
      const int64_t number = head.takes_one_hot() ? i % head.classes() : std::llround(labels[i]);
      const double share = head.takes_one_hot() ? labels[i] : 1;
      if (number < 0 || number >= head.classes()) continue;
      weights[number] += share;
      total += share;
    }
  });
  const auto present = static_cast<double>(std::ssize(weights) - std::ranges::count(weights, 0));
  for (double& weight : weights) weight = ratio(total, present * weight);
  return weights;
}

std::vector<double> DatasetBuilder::class_weights(const std::vector<std::string>& given,
                                                  const Dataset& data,
                                                  const Objective& objective) const {
  const Head& head = objective.heads().front();
  if (objective.heads().size() > 1 || head.classes() == 0) {
    throw bad_input("--class-weight needs a model with one output, and a loss over classes");
  }
  std::vector<double> weights(head.classes(), 1);
  if (given == std::vector<std::string>{"balanced"}) {
    if (data.labels.empty()) return weights;  // a plan needs no labels
    return balanced_weights(data, head);
  }
  ClassList names = classes_in_use();
  while (names.size() < weights.size()) names.push_back(std::to_string(names.size()));
  for (const std::string& entry : given) {
    const size_t equals = entry.rfind('=');
    const auto name = std::ranges::find(names, entry.substr(0, equals));
    const auto weight = parse_number<double>(std::string_view(entry).substr(equals + 1));
    if (equals == std::string::npos || name == names.end() || !weight || !std::isfinite(*weight) ||
        *weight < 0) {
      throw bad_input("--class-weight: expected balanced, or CLASS=WEIGHT, not '{}'", entry)
          .with_hint("the classes are " + list_some(names, 30));
    }
    weights[name - names.begin()] = *weight;
  }
  return weights;
}

}  // namespace abreast::engine
