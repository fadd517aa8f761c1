#include "train/loss/metrics.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <numeric>

namespace abreast::engine {
namespace {

using X = const at::Tensor&;
using P = const Estimate&;
using Sums = std::span<const double>;

MetricRule mean_of(const Criterion& criterion, bool is_better_higher) {
  MetricRule metric{.labels = criterion.labels,
                    .is_better_higher = is_better_higher,
                    .ignored_class = criterion.ignored_class,
                    .sees_whole_batch = criterion.sees_whole_batch};
  metric.sums = [=](P p, X y, at::Tensor weights) {
    const at::Tensor values = criterion.values(p, y);
    if (criterion.ignored_class) {
      weights = weights.defined() ? weights.mul(y.ne(*criterion.ignored_class))
                                  : y.ne(*criterion.ignored_class);
    }
    if (weights.defined())
      return at::stack({values.mul(weights).sum(at::kDouble), weights.sum(at::kDouble)});
    const at::Tensor sum = values.sum(at::kDouble);
    return at::stack({sum, sum.new_full({}, values.numel())});
  };
  metric.result = [](Sums sums) { return ratio(sums[0], sums[1]); };
  return metric;
}

std::optional<Criterion> find_accuracy(Settings& settings, const Shape& output,
                                       const Shape& labels) {
  std::string kind = settings.kind();
  const auto share = [](X hits) { return hits.to(at::kFloat).mean(-1); };
  // As a name it means whichever accuracy suits. The class Accuracy is another thing.
  if (kind == "acc" || (kind == "accuracy" && !settings.has("name"))) {
    const bool sparse = labels.size() < output.size() || (!labels.empty() && labels.back() == 1);
    kind = sparse ? "sparsecategoricalaccuracy" : "categoricalaccuracy";
    if (output.back() == 1) kind = "binaryaccuracy";
  }
  if (kind == "accuracy")
    return Criterion{.values = [=](P p, X y) { return share(p.output().eq(y)); }};
  if (kind == "binaryaccuracy") {
    const double threshold = settings.number("threshold", 0.5);
    return Criterion{.values = [=](P p, X y) { return share(p.output().gt(threshold).eq(y)); }};
  }
  const bool is_sparse = kind.starts_with("sparse");
  const auto of_classes = [=](const std::function<at::Tensor(X, X)>& is_hit) {
    return Criterion{is_sparse ? Labels::any_classes : Labels::any,
                     [=](P p, X y) { return is_hit(p.output(), is_sparse ? y : y.argmax(-1)); }};
  };
  if (is_sparse) kind.erase(0, std::string_view("sparse").size());
  if (kind == "categoricalaccuracy") return of_classes([](X p, X y) { return p.argmax(-1).eq(y); });
  if (kind != "topkcategoricalaccuracy") return std::nullopt;
  settings.allow_only("from_sorted_ids", {"false"});
  return of_classes([k = settings.integer("k", 5)](X p, X y) {
    const at::Tensor within = y.clamp(0, p.size(-1) - 1);
    const at::Tensor own = p.gather(-1, within.to(at::kLong).unsqueeze(-1));
    return p.gt(own).sum(-1).lt(k).logical_and(within.eq(y));
  });
}

// Sums each of the terms over all but the last axis.
at::Tensor sum_by_column(const Tensors& terms, X weights) {
  at::Tensor all = at::stack(terms).to(at::kDouble);
  if (weights.defined()) all = all.mul(weights.unsqueeze(-1));
  return all.flatten(1, -2).sum(1);
}

// True positives, false positives, false negatives and true negatives.
at::Tensor confusion(X guesses, X labels, X weights) {
  const at::Tensor truth = labels.ne(0);
  return sum_by_column({guesses.logical_and(truth), guesses.gt(truth), guesses.lt(truth),
                        guesses.logical_or(truth).logical_not()},
                       weights);
}

std::optional<MetricRule> find_count(Settings& settings, int64_t columns) {
  const std::string kind = settings.kind();
  const std::vector<std::string> counts{"truepositives", "falsepositives", "falsenegatives",
                                        "truenegatives"};
  const auto index = std::ranges::find(counts, kind) - counts.begin();
  MetricRule metric{.is_better_higher = !kind.starts_with("false"), .size = 4};
  metric.result = [=](Sums sums) { return sums[index]; };
  if (kind == "precision" || kind == "recall") {
    metric.result = [miss = kind == "precision" ? 1 : 2](Sums sums) {
      return ratio(sums[0], sums[0] + sums[miss]);
    };
  } else if (index == std::ssize(counts)) {
    return std::nullopt;
  }
  const std::vector<double> thresholds = settings.numbers("thresholds").values;
  if (thresholds.size() > 1) throw settings.unsupported("thresholds");
  const int64_t only = settings.integer("class_id", -1);
  if (only >= columns) throw settings.unsupported("class_id");
  metric.sums = [=, threshold = thresholds.empty() ? 0.5 : thresholds[0]](P p, X y, X weights) {
    const at::Tensor all = confusion(p.output().gt(threshold), y, weights);
    return only < 0 ? all.sum(1) : all.select(1, only);
  };
  return metric;
}

MetricRule f_score(Settings& settings, int64_t columns) {
  const std::string average = settings.text("average", "");
  if (average.empty() && columns > 1) {
    throw bad_input("{} gives a score for each class", settings.owner())
        .with_hint("compile it with an `average`");
  }
  settings.allow_only("average", {R"("micro")", R"("macro")", R"("weighted")"});
  const double beta = settings.number("beta", 1);
  const double threshold = settings.number("threshold", NAN);
  MetricRule metric{.size = 4 * columns};
  metric.sums = [=](P p, X y, X weights) {
    X x = p.output();
    const at::Tensor guesses = std::isnan(threshold)
                                   ? x.ge(x.amax(-1, true)).logical_and(x.abs().gt(1e-9))
                                   : x.gt(threshold);
    return confusion(guesses, y, weights).t().flatten();
  };
  const auto score = [=](Sums sums) {
    const double hits = (1 + beta * beta) * sums[0];
    return ratio(hits, hits + sums[1] + beta * beta * sums[2]);
  };
  metric.result = [=](Sums sums) {
    std::array<double, 4> pooled{};
    double total = 0;
    double weights = 0;
    for (int64_t column = 0; column < columns; ++column) {
      const Sums own = sums.subspan(4 * column, 4);
      const double weight = average == "weighted" ? own[0] + own[2] : 1;
      std::ranges::transform(pooled, own, pooled.begin(), std::plus());
      total += weight * score(own);
      weights += weight;
    }
    return average == "micro" ? score(pooled) : ratio(total, weights);
  };
  return metric;
}

// Davis and Goadrich (2006): between two thresholds it is the counts that are linear.
double precision_area(double hits_before, double guesses_before, double hits, double guesses) {
  const double slope = ratio(hits - hits_before, guesses - guesses_before);
  const double growth = guesses_before > 0 ? std::log(guesses / guesses_before) : 0;
  return slope * (hits - hits_before + (hits_before - slope * guesses_before) * growth);
}

// The sums are the weights of the negatives and of the positives between each two thresholds.
MetricRule area_under_curve(Settings& settings) {
  const int64_t bins = settings.integer("num_thresholds", 200) - 1;
  if (bins < 1 || bins > 1'000'000) throw settings.unsupported("num_thresholds");
  settings.allow_only("curve", {R"("ROC")", R"("PR")"});
  settings.allow_only("summation_method", {R"("interpolation")"});
  settings.allow_only("multi_label", {"false"});
  const bool from_logits = settings.flag("from_logits", false);
  MetricRule metric{.size = 2 * bins};
  metric.sums = [=](P p, X y, X weights) {
    const at::Tensor x = from_logits ? p.output().sigmoid() : p.output();
    const at::Tensor bin = x.nan_to_num().mul_(bins).ceil_().clamp_(1, bins).sub_(1);
    const at::Tensor each = weights.defined() ? weights.unsqueeze(-1) : x.new_ones({});
    return x.new_zeros({2 * bins}, at::kDouble)
        .index_add_(0, bin.mul_(2).add_(y.ne(0)).to(at::kLong).flatten(),
                    each.to(at::kDouble).expand_as(x).flatten());
  };
  metric.result = [=, is_roc = settings.text("curve", "ROC") == "ROC"](Sums sums) {
    double area = 0;
    double hits = 0;
    double alarms = 0;
    for (int64_t bin = bins; bin-- > 0;) {
      const double more_alarms = sums[2 * bin];
      const double more_hits = sums[2 * bin + 1];
      area += is_roc ? more_alarms * (hits + more_hits / 2)
                     : precision_area(hits, hits + alarms, hits + more_hits,
                                      hits + alarms + more_hits + more_alarms);
      hits += more_hits;
      alarms += more_alarms;
    }
    return ratio(area, is_roc ? hits * alarms : hits);
  };
  return metric;
}

MetricRule r2_score(Settings& settings, int64_t columns) {
  settings.allow_only("class_aggregation", {R"("uniform_average")"});
  settings.allow_only("num_regressors", {"0"});
  MetricRule metric{.size = 4 * columns};
  metric.sums = [](P p, X labels, X weights) {
    const at::Tensor y = labels.to(at::kDouble);
    return sum_by_column({y.new_ones(y.sizes()), y, y.square(), y.sub(p.output()).square()},
                         weights)
        .t()
        .flatten();
  };
  metric.result = [=](Sums sums) {
    double total = 0;
    for (int64_t column = 0; column < columns; ++column) {
      const Sums own = sums.subspan(4 * column, 4);
      const double spread = own[2] - own[1] * ratio(own[1], own[0]);
      if (spread > 0) total += 1 - own[3] / spread;
    }
    return total / static_cast<double>(columns);
  };
  return metric;
}

// The sums are each class's hits, guesses and labels.
std::function<double(Sums)> mean_iou(Settings& settings, int64_t count) {
  Shape targets = settings.sizes("target_class_ids");
  if (targets.empty()) {
    targets.resize(count);
    std::iota(targets.begin(), targets.end(), 0);
  }
  if (std::ranges::min(targets) < 0 || std::ranges::max(targets) >= count)
    throw settings.unsupported("target_class_ids");
  return [=](Sums sums) {
    double total = 0;
    double present = 0;
    for (const int64_t target : targets) {
      const double either = sums[count + target] + sums[2 * count + target] - sums[target];
      total += ratio(sums[target], either);
      present += either > 0 ? 1 : 0;
    }
    return ratio(total, present);
  };
}

MetricRule intersection_over_union(Settings& settings) {
  const std::string kind = settings.kind();
  const bool is_binary = kind == "binaryiou";
  const bool is_one_hot = kind.starts_with("onehot");
  const int64_t count = is_binary ? 2 : settings.positive("num_classes");
  if (count > 1'000'000) throw settings.unsupported("num_classes");
  const double threshold = is_binary ? settings.number("threshold", 0.5) : 0;
  const bool has_scores = !settings.flag("sparse_y_pred", !is_one_hot);
  const bool has_rows = !settings.flag("sparse_y_true", !is_one_hot);
  const int64_t ignored = settings.integer("ignore_class", -1);
  const bool has_whole_weights = settings.text("dtype", "int").starts_with("int");
  settings.allow_only("axis", {"-1"});
  if (has_rows && !has_scores) throw settings.unsupported("sparse_y_pred");

  MetricRule metric{.labels = has_scores && !has_rows ? Labels::any_classes : Labels::any,
                    .size = 3 * count};
  metric.sums = [=](P p, X y, X weights) {
    const at::Tensor x = is_binary ? p.output().ge(threshold) : p.output();
    const at::Tensor guess = has_scores ? x.argmax(-1) : x.to(at::kLong);
    const at::Tensor truth = has_rows ? y.argmax(-1) : y.to(at::kLong);
    const auto is_class = [&](X numbers) { return numbers.ge(0).logical_and(numbers.lt(count)); };
    at::Tensor each = is_class(guess).mul(is_class(truth)).mul(truth.ne(ignored)).to(at::kDouble);
    if (weights.defined()) {
      const at::Tensor given = has_whole_weights ? weights.to(at::kLong) : weights;
      each = each.mul(has_scores ? given : given.unsqueeze(-1));
    }
    const auto by_class = [&](X numbers, X terms) {
      return terms.new_zeros({count}).index_add_(0, numbers.clamp(0, count - 1).flatten(),
                                                 terms.flatten());
    };
    return at::cat(
        {by_class(truth, each.mul(guess.eq(truth))), by_class(guess, each), by_class(truth, each)});
  };
  metric.result = mean_iou(settings, count);
  return metric;
}

bool is_iou(const std::string& kind) {
  return std::ranges::count(std::array{"iou", "meaniou", "binaryiou", "onehotiou", "onehotmeaniou"},
                            kind) > 0;
}

std::optional<MetricRule> find_metric(Settings& settings, const Shape& output,
                                      const Shape& labels) {
  const std::string kind = settings.kind();
  if (is_iou(kind)) return intersection_over_union(settings);
  if (const auto accuracy = find_accuracy(settings, output, labels))
    return mean_of(*accuracy, true);
  if (auto count = find_count(settings, output.back())) return count;
  if (kind == "auc") return area_under_curve(settings);
  if (kind == "f1score" || kind == "fbetascore") return f_score(settings, output.back());
  if (kind == "r2score") return r2_score(settings, output.back());
  if (kind == "rootmeansquarederror") {
    MetricRule metric =
        mean_of({.values = [](P p, X y) { return p.output().sub(y).square().mean(-1); }}, false);
    metric.result = [](Sums sums) { return std::sqrt(ratio(sums[0], sums[1])); };
    return metric;
  }
  std::optional<Criterion> loss = find_loss(settings);
  if (!loss) return std::nullopt;
  // As a loss it is negated, so that less is better.
  const bool is_similarity = kind == "cosinesimilarity";
  if (is_similarity)
    loss->values = [negated = loss->values](P p, X y) { return negated(p, y).neg(); };
  return mean_of(*loss, is_similarity);
}

}  // namespace

MetricRule read_metric(Settings settings, const Shape& output, const Shape& labels,
                       const UserCriteria& own) {
  if (const std::optional<Criterion> criterion = own ? own(settings) : std::nullopt) {
    MetricRule metric = mean_of(*criterion, /*is_better_higher=*/false);
    metric.name = settings.text("name", settings.class_name());
    return metric;
  }
  std::optional<MetricRule> metric = find_metric(settings, output, labels);
  if (!metric) {
    throw bad_input("{} is not supported", settings.owner())
        .with_hint("name others with --metrics, or give --metrics none; docs/keras.md lists them");
  }
  metric->name = settings.text("name", settings.class_name());
  if (!is_iou(settings.kind())) settings.allow_only("dtype", {R"("float32")"});
  settings.finish();
  return *metric;
}

}  // namespace abreast::engine
