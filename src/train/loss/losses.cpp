#include "train/loss/losses.h"

#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/huber_loss.h>
#include <ATen/ops/softplus.h>

#include <map>
#include <numbers>

#include "train/loss/user_metric.h"

namespace abreast::engine {
namespace {

using X = const at::Tensor&;
using P = const Estimate&;
constexpr double kEpsilon = 1e-7;

at::Tensor clipped(X probabilities) {
  return probabilities.clamp(kEpsilon, 1 - kEpsilon);
}

// The mean of term(output, label) over the last axis.
Criterion mean_of(std::function<at::Tensor(X, X)> term) {
  return {.values = [term = std::move(term)](P p, X y) { return term(p.output(), y).mean(-1); }};
}

// Labels of 0 and 1 stand for -1 and 1.
at::Tensor hinge(X output, X y) {
  return output.mul(y.masked_fill(y.eq(0), -1)).neg().add(1).relu();
}

at::Tensor unit(X x) {
  return x.div(x.square().sum(-1, true).clamp_min(kEpsilon * kEpsilon).sqrt());
}

// The options that all cross-entropies have.
struct Entropy {
  Entropy(Settings& settings, std::string_view link)
      : link(link),
        from_logits(settings.flag("from_logits", false)),
        smoothing(settings.number("label_smoothing", 0)) {
    settings.allow_only("axis", {"-1"});
  }

  // Undefined if there are only probabilities.
  at::Tensor logits(P p) const {
    if (p.has_logits_of(link)) return p.logits();
    return from_logits ? p.output() : at::Tensor();
  }
  at::Tensor smoothed(X y, int64_t classes) const {
    return smoothing == 0 ? y : y.mul(1 - smoothing).add_(smoothing / static_cast<double>(classes));
  }

  std::string_view link;
  bool from_logits;
  double smoothing;
};

// The focal forms are those of Lin and others (2017).
Criterion binary_entropy(Settings& settings, bool is_focal) {
  const Entropy entropy(settings, "sigmoid");
  const double gamma = is_focal ? settings.number("gamma", 2) : 0;
  const double alpha = is_focal ? settings.number("alpha", 0.25) : 0;
  const bool balances = is_focal && settings.flag("apply_class_balancing", false);
  const auto values = [=](P p, X labels) {
    at::Tensor logits = entropy.logits(p);
    if (!logits.defined()) logits = clipped(p.output()).logit();
    const at::Tensor y = entropy.smoothed(labels, 2);
    at::Tensor terms = at::binary_cross_entropy_with_logits(logits, y, {}, {}, at::Reduction::None);
    if (is_focal) terms = terms.mul(y.addcmul(logits.sigmoid(), y.mul(-2).add_(1)).pow(gamma));
    if (balances) terms = terms.mul(y.mul(2 * alpha - 1).add_(1 - alpha));
    return terms.mean(-1);
  };
  return {Labels::probabilities, values, entropy.link};
}

Criterion categorical_entropy(Settings& settings, bool is_focal) {
  const Entropy entropy(settings, "softmax");
  const double gamma = is_focal ? settings.number("gamma", 2) : 0;
  const double alpha = is_focal ? settings.number("alpha", 0.25) : 0;
  const auto values = [=](P p, X y) {
    const at::Tensor logits = entropy.logits(p);
    at::Tensor logs = logits.defined() ? logits.log_softmax(-1)
                                       : clipped(p.output().div(p.output().sum(-1, true))).log();
    if (is_focal) logs = logs.mul(clipped(logs.exp()).neg().add(1).pow(gamma)).mul(alpha);
    return logs.mul(entropy.smoothed(y, y.size(-1))).sum(-1).neg();
  };
  return {Labels::probabilities, values, entropy.link};
}

Criterion sparse_entropy(Settings& settings) {
  if (settings.has("label_smoothing")) throw settings.unsupported("label_smoothing");
  const Entropy entropy(settings, "softmax");
  std::optional<int64_t> ignored;
  if (settings.has("ignore_class")) ignored = settings.integer("ignore_class");
  const auto values = [=](P p, X y) {
    at::Tensor logits = entropy.logits(p);
    if (!logits.defined()) logits = clipped(p.output()).log();
    const at::Tensor classes = (ignored ? y.masked_fill(y.eq(*ignored), 0) : y).to(at::kLong);
    return logits.log_softmax(-1).gather(-1, classes.unsqueeze(-1)).squeeze(-1).neg();
  };
  return {Labels::classes, values, entropy.link, ignored};
}

// Dice's loss is Tversky's with both weights at a half, and half the epsilon. Unless some axes are
// named, it is one ratio of sums over the whole batch, which then stands at every position.
Criterion overlap(Settings& settings, bool is_dice) {
  const double missed = is_dice ? 0.5 : settings.number("alpha", 0.5);
  const double spurious = is_dice ? 0.5 : settings.number("beta", 0.5);
  const double epsilon = is_dice ? kEpsilon / 2 : kEpsilon;
  settings.allow_only("reduction", {R"("sum_over_batch_size")", R"("mean")", R"("auto")"});
  Criterion criterion = user_criterion([=, axes = settings.sizes("axis")](X y, X p) {
    const auto total = [&](X x) { return x.sum(axes, /*keepdim=*/true); };
    const at::Tensor both = total(y.mul(p));
    const at::Tensor either = both.mul(1 - missed - spurious).add(total(y), missed);
    const at::Tensor index = both.div(either.add(total(p), spurious).add(epsilon));
    return index.neg().add(1).mean(-1).expand(p.sizes().slice(0, p.dim() - 1));
  });
  criterion.labels = Labels::any;
  return criterion;
}

std::optional<Criterion> find_without_options(const std::string& kind) {
  if (kind == "meansquarederror") return mean_of([](X p, X y) { return p.sub(y).square(); });
  if (kind == "meanabsoluteerror") return mean_of([](X p, X y) { return p.sub(y).abs(); });
  if (kind == "meanabsolutepercentageerror") {
    return mean_of(
        [](X p, X y) { return p.sub(y).abs().div(y.abs().clamp_min(kEpsilon)).mul(100); });
  }
  if (kind == "meansquaredlogarithmicerror") {
    return mean_of([](X p, X y) {
      return p.clamp_min(kEpsilon).log1p().sub(y.clamp_min(kEpsilon).log1p()).square();
    });
  }
  if (kind == "logcosh") {
    return mean_of([](X p, X y) {
      return p.sub(y).add(at::softplus(y.sub(p).mul(2))).sub(std::numbers::ln2);
    });
  }
  if (kind == "poisson")
    return mean_of([](X p, X y) { return p.sub(y.mul(p.add(kEpsilon).log())); });
  if (kind == "hinge") return mean_of(hinge);
  if (kind == "squaredhinge") return mean_of([](X p, X y) { return hinge(p, y).square(); });
  if (kind == "categoricalhinge") {
    return Criterion{Labels::probabilities, [](P p, X y) {
                       const at::Tensor right = p.output().mul(y);
                       return p.output().sub(right).amax(-1).sub(right.sum(-1)).add(1).relu();
                     }};
  }
  if (kind == "kldivergence") {
    return Criterion{.values = [](P p, X labels) {
      const at::Tensor y = labels.clamp(kEpsilon, 1);
      return y.mul(y.div(p.output().clamp(kEpsilon, 1)).log()).sum(-1);
    }};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Criterion> find_loss(Settings& settings) {
  const std::map<std::string, std::string> aliases{
      {"bce", "binarycrossentropy"}, {"cce", "categoricalcrossentropy"},
      {"kld", "kldivergence"},       {"kullbackleiblerdivergence", "kldivergence"},
      {"huberloss", "huber"},        {"logcosherror", "logcosh"},
      {"mae", "meanabsoluteerror"},  {"mape", "meanabsolutepercentageerror"},
      {"mse", "meansquarederror"},   {"msle", "meansquaredlogarithmicerror"}};
  const std::string kind =
      aliases.contains(settings.kind()) ? aliases.at(settings.kind()) : settings.kind();
  if (kind == "binarycrossentropy") return binary_entropy(settings, /*is_focal=*/false);
  if (kind == "binaryfocalcrossentropy") return binary_entropy(settings, /*is_focal=*/true);
  if (kind == "categoricalcrossentropy") return categorical_entropy(settings, /*is_focal=*/false);
  if (kind == "categoricalfocalcrossentropy")
    return categorical_entropy(settings, /*is_focal=*/true);
  if (kind == "sparsecategoricalcrossentropy") return sparse_entropy(settings);
  if (kind == "dice" || kind == "tversky") return overlap(settings, kind == "dice");
  if (kind == "huber") {
    return mean_of([delta = settings.number("delta", 1)](X p, X y) {
      return at::huber_loss(p, y, at::Reduction::None, delta);
    });
  }
  if (kind != "cosinesimilarity") return find_without_options(kind);
  settings.allow_only("axis", {"-1"});
  return Criterion{.values = [](P p, X y) { return unit(p.output()).mul(unit(y)).sum(-1).neg(); }};
}

Loss read_loss(Settings settings, const UserCriteria& own) {
  std::optional<Criterion> criterion = own ? own(settings) : std::nullopt;
  const bool is_own = criterion.has_value();
  if (!is_own) criterion = find_loss(settings);
  if (!criterion) {
    throw bad_input("{} is not supported", settings.owner())
        .with_hint("name another with --loss; docs/keras.md lists them");
  }
  Loss loss{settings.text("name", settings.class_name()), *criterion};
  settings.allow_only("reduction", {R"("sum_over_batch_size")", R"("mean")", R"("auto")",
                                    R"("sum")", R"("mean_with_sample_weight")"});
  if (settings.is_null("reduction")) throw settings.unsupported("reduction");
  const std::string reduction = settings.text("reduction", "");
  if (reduction == "sum") loss.divisor = Loss::Divisor::none;
  if (reduction == "mean_with_sample_weight") loss.divisor = Loss::Divisor::weights;
  settings.allow_only("dtype", {R"("float32")"});
  if (!is_own) settings.finish();
  return loss;
}

}  // namespace abreast::engine
