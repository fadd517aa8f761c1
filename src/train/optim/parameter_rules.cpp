#include "train/optim/parameter_rules.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <limits>

#include <re2/re2.h>
#include <nlohmann/json.hpp>

namespace abreast::engine {
namespace {

class ParameterRule : public UpdateRule {
 public:
  bool takes_whole_parameters() const final { return true; }
  void apply_on_cpu(const Update& update) const final {
    apply_with_libtorch(update);
    update.gradients.zero_();
  }
};

void shrink(const Update& update, double decay) {
  if (decay != 0 && update.decays) update.weights.mul_(1 - decay);
}

at::Tensor root_mean_square(const at::Tensor& x) {
  return x.norm().div_(std::sqrt(static_cast<double>(x.numel())));
}

// Shazeer and Stern (2018). Keras keeps the means of the rows and of the columns, and also their
// product. The two are the product's own means, so only that is kept here.
class Adafactor final : public ParameterRule {
 public:
  explicit Adafactor(Settings& settings)
      : decay_power_(settings.number("beta_2_decay", -0.8)),
        least_square_(settings.number("epsilon_1", 1e-30)),
        least_scale_(settings.number("epsilon_2", 1e-3)),
        threshold_(settings.number("clip_threshold", 1)) {
    settings.skip({"relative_step"});  // Keras bounds the rate in the same way without it
  }

  int slot_count() const override { return 1; }

  void apply_with_libtorch(const Update& update) const override {
    shrink(update, update.decay);
    const auto step = static_cast<double>(update.iteration);
    const at::Tensor& squares = update.slots[0].lerp_(update.gradients.square().add_(least_square_),
                                                      std::pow(step, decay_power_));
    if (squares.dim() >= 2) {
      const at::Tensor rows = squares.mean(-1, /*keepdim=*/true);
      const at::Tensor columns = squares.mean(-2, /*keepdim=*/true);
      // The product underflows where both a row and a column have never had a gradient.
      squares.copy_(rows.div(rows.mean(-2, /*keepdim=*/true)))
          .mul_(columns)
          .clamp_min_(std::numeric_limits<float>::min());
    }
    const at::Tensor& direction = update.gradients.div_(squares.sqrt());
    const at::Tensor excess = root_mean_square(direction).div_(threshold_).clamp_min_(1);
    update.weights.addcmul_(direction,
                            root_mean_square(update.weights).clamp_min_(least_scale_).div_(excess),
                            -std::min(update.rate, 1 / std::sqrt(step)));
  }

 private:
  double decay_power_;
  double least_square_;
  double least_scale_;
  double threshold_;
};

// You and others (2020).
class Lamb final : public ParameterRule {
 public:
  explicit Lamb(Settings& settings)
      : beta_1_(settings.fraction("beta_1", 0.9)),
        beta_2_(settings.fraction("beta_2", 0.999)),
        epsilon_(settings.number("epsilon", 1e-7)) {}

  int slot_count() const override { return 2; }

  void apply_with_libtorch(const Update& update) const override {
    shrink(update, update.decay);
    const at::Tensor& mean = update.slots[0].lerp_(update.gradients, 1 - beta_1_);
    const at::Tensor& direction = update.gradients.square_();
    direction.copy_(update.slots[1].lerp_(direction, 1 - beta_2_))
        .div_(unbiased(beta_2_, update.iteration))
        .sqrt_()
        .add_(epsilon_)
        .reciprocal_()
        .mul_(mean)
        .div_(unbiased(beta_1_, update.iteration));
    const at::Tensor own = update.weights.norm();
    const at::Tensor step = direction.norm();
    update.weights.addcmul_(direction, own.div(step).masked_fill_(own.minimum(step).eq(0), 1),
                            -update.rate);
  }

 private:
  double beta_1_;
  double beta_2_;
  double epsilon_;
};

// Jordan and others (2024): a matrix steps along its momentum, made nearly orthogonal. Any other
// parameter has AdamW.
class Muon final : public ParameterRule {
 public:
  explicit Muon(Settings& settings)
      : momentum_(settings.fraction("momentum", 0.95)),
        nesterov_(settings.flag("nesterov", true)),
        rounds_(settings.integer("ns_steps", 5)),
        polynomial_{settings.number("muon_a", 3.4445), settings.number("muon_b", -4.775),
                    settings.number("muon_c", 2.0315)},
        adam_ratio_(settings.number("adam_lr_ratio", 1)),
        adam_decay_(settings.is_null("adam_weight_decay")
                        ? 0
                        : settings.number("adam_weight_decay", 0.004)) {
    if (!settings.is_null("rms_rate")) scale_ = settings.number("rms_rate", 0.2);
    Settings adam(Json{{"class_name", "Adam"},
                       {"config",
                        {{"beta_1", settings.fraction("adam_beta_1", 0.9)},
                         {"beta_2", settings.fraction("adam_beta_2", 0.999)},
                         {"epsilon", settings.number("epsilon", 1e-7)}}}},
                  "optimizer");
    adam_ = make_adam(adam);
    if (settings.flag("exclude_embeddings", true)) excluded_.emplace_back("(?i)embedding");
    const Json* patterns = settings.raw("exclude_layers");
    for (const Json& pattern : patterns != nullptr ? unwrapped(*patterns) : Json::array()) {
      if (!pattern.is_string() ||
          !excluded_.emplace_back(pattern.get<std::string>(), RE2::Quiet).ok())
        throw settings.unsupported("exclude_layers");
    }
  }

  int slot_count() const override { return 2; }
  bool uses(int slot, std::string_view name, size_t rank) const override {
    return slot == 0 || rank != 2 || std::ranges::any_of(excluded_, [&](const RE2& pattern) {
             return RE2::PartialMatch({name.data(), name.size()}, pattern);
           });
  }

  void apply_with_libtorch(const Update& update) const override {
    if (uses(1, update.name, update.weights.dim())) {
      shrink(update, adam_decay_ * update.rate);
      Update by_adam = update;
      std::tie(by_adam.rate, by_adam.decay) = std::pair(update.rate * adam_ratio_, 0);
      adam_->apply_with_libtorch(by_adam);
      return;
    }
    shrink(update, update.decay);
    const at::Tensor& velocity = update.slots[0].mul_(momentum_).add_(update.gradients);
    const auto longest = static_cast<double>(std::ranges::max(velocity.sizes()));
    update.weights.sub_(
        orthogonal(nesterov_ ? update.gradients.add_(velocity, momentum_) : velocity),
        update.rate * (scale_ ? *scale_ * std::sqrt(longest) : 1));
  }

 private:
  // By Newton and Schulz's iteration.
  at::Tensor orthogonal(const at::Tensor& matrix) const {
    if (matrix.size(0) > matrix.size(1)) return orthogonal(matrix.t()).t();
    const auto [a, b, c] = polynomial_;
    at::Tensor x = matrix.div(matrix.norm().add_(1e-7));
    for (int64_t round = 0; round < rounds_; ++round) {
      const at::Tensor gram = x.mm(x.t());
      x = x.addmm(gram.addmm(gram, gram, b, c), x, a);
    }
    return x;
  }

  double momentum_;
  bool nesterov_;
  int64_t rounds_;
  std::array<double, 3> polynomial_;
  std::optional<double> scale_;
  double adam_ratio_;
  double adam_decay_;
  std::shared_ptr<const UpdateRule> adam_;
  std::deque<RE2> excluded_;
};

}  // namespace

std::shared_ptr<const UpdateRule> make_adafactor(Settings& settings) {
  return std::make_shared<Adafactor>(settings);
}

std::shared_ptr<const UpdateRule> make_lamb(Settings& settings) {
  return std::make_shared<Lamb>(settings);
}

std::shared_ptr<const UpdateRule> make_muon(Settings& settings) {
  return std::make_shared<Muon>(settings);
}

}  // namespace abreast::engine
