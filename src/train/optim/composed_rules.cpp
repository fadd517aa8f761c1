#include "train/optim/composed_rules.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace abreast::engine {
namespace {

class ComposedRule : public UpdateRule {
 public:
  // A piece stays in the cache from one operator to the next.
  void apply_on_cpu(const Update& update) const final {
    apply_in_pieces(update, int64_t{1} << 15);
    update.gradients.zero_();
  }
  // The pieces bound the memory of the operators' results, for which the plan has no entry.
  void apply_with_libtorch(const Update& update) const final {
    apply_in_pieces(update, int64_t{1} << 20);
  }

 protected:
  virtual void apply(const Update& piece) const = 0;

 private:
  void apply_in_pieces(const Update& update, int64_t length) const {
    for (int64_t begin = 0; begin < update.weights.numel(); begin += length) {
      const Update piece = update.part({begin, std::min(begin + length, update.weights.numel())});
      if (piece.decay != 0) piece.weights.mul_(1 - piece.decay);
      apply(piece);
    }
  }
};

class Adadelta final : public ComposedRule {
 public:
  explicit Adadelta(Settings& settings)
      : rho_(settings.fraction("rho", 0.95)), epsilon_(settings.number("epsilon", 1e-7)) {}

  int slot_count() const override { return 2; }

 private:
  void apply(const Update& piece) const override {
    const at::Tensor& gradients = piece.gradients;
    const at::Tensor& squares = piece.slots[0].mul_(rho_).addcmul_(gradients, gradients, 1 - rho_);
    const at::Tensor steps =
        piece.slots[1].add(epsilon_).div_(squares.add(epsilon_)).sqrt_().mul_(gradients);
    piece.slots[1].mul_(rho_).addcmul_(steps, steps, 1 - rho_);
    piece.weights.sub_(steps, piece.rate);
  }

  double rho_;
  double epsilon_;
};

class Adagrad final : public ComposedRule {
 public:
  explicit Adagrad(Settings& settings)
      : first_sum_(settings.number("initial_accumulator_value", 0.1)),
        epsilon_(settings.number("epsilon", 1e-7)) {}

  int slot_count() const override { return 1; }
  void clear(int /*slot*/, const at::Tensor& state, const at::Tensor& /*weights*/) const override {
    state.fill_(first_sum_);
  }

 private:
  void apply(const Update& piece) const override {
    const at::Tensor& squares = piece.slots[0].addcmul_(piece.gradients, piece.gradients);
    piece.weights.addcdiv_(piece.gradients, squares.add(epsilon_).sqrt_(), -piece.rate);
  }

  double first_sum_;
  double epsilon_;
};

// The options of Adam's variants.
class TwoMoments : public ComposedRule {
 public:
  explicit TwoMoments(Settings& settings, double epsilon = 1e-7)
      : beta_1_(settings.fraction("beta_1", 0.9)),
        beta_2_(settings.fraction("beta_2", 0.999)),
        epsilon_(settings.number("epsilon", epsilon)) {}

  int slot_count() const final { return 2; }

 protected:
  double beta_1() const { return beta_1_; }
  double beta_2() const { return beta_2_; }
  double epsilon() const { return epsilon_; }

 private:
  double beta_1_;
  double beta_2_;
  double epsilon_;
};

class Adamax final : public TwoMoments {
 public:
  using TwoMoments::TwoMoments;

 private:
  void apply(const Update& piece) const override {
    const at::Tensor& mean = piece.slots[0].lerp_(piece.gradients, 1 - beta_1());
    const at::Tensor& largest = piece.slots[1].mul_(beta_2()).clamp_min_(piece.gradients.abs_());
    piece.weights.addcdiv_(mean, largest.add(epsilon()),
                           -piece.rate / unbiased(beta_1(), piece.iteration));
  }
};

class Nadam final : public TwoMoments {
 public:
  using TwoMoments::TwoMoments;

  // The product of the momenta so far.
  std::optional<float> stored_number(int64_t iterations) const override {
    double product = 1;
    for (int64_t step = 1; step <= iterations && product > std::numeric_limits<float>::min();)
      product *= momentum(step++);
    return static_cast<float>(product);
  }

 private:
  double momentum(int64_t step) const {
    return beta_1() * (1 - std::pow(0.96, static_cast<double>(step)) / 2);
  }

  void apply(const Update& piece) const override {
    const int64_t step = piece.iteration;
    const double product = stored_number(step).value_or(0);
    const double next = momentum(step + 1);
    const auto beta = [](double value) { return 1.0F - static_cast<float>(value); };
    const at::Tensor& mean = piece.slots[0].lerp_(piece.gradients, beta(beta_1()));
    const at::Tensor& squares = piece.slots[1].lerp_(piece.gradients.square(), beta(beta_2()));
    const at::Tensor& direction = piece.gradients.mul_((1 - momentum(step)) / (1 - product))
                                      .add_(mean, next / (1 - product * next));
    piece.weights.addcdiv_(direction, squares.div(unbiased(beta_2(), step)).sqrt_().add_(epsilon()),
                           -piece.rate);
  }
};

// After Defazio and others (2024). On PyTorch and TensorFlow, Keras moves the first slot before it
// reads its old value. beta_1 then cancels out, and the weights are the mean of that slot so far.
class ScheduleFreeAdamW final : public TwoMoments {
 public:
  explicit ScheduleFreeAdamW(Settings& settings)
      : TwoMoments(settings, 1e-8), warmup_steps_(settings.number("warmup_steps", 0)) {}

  void clear(int slot, const at::Tensor& state, const at::Tensor& weights) const override {
    slot == 0 ? state.copy_(weights) : state.zero_();
  }

 private:
  void apply(const Update& piece) const override {
    const auto step = static_cast<double>(piece.iteration);
    const at::Tensor& squares = piece.slots[1].lerp_(piece.gradients.square(), 1 - beta_2());
    piece.slots[0].addcdiv_(
        piece.gradients, squares.div(unbiased(beta_2(), piece.iteration)).sqrt_().add_(epsilon()),
        -piece.rate * step / std::max(step, warmup_steps_));
    piece.weights.lerp_(piece.slots[0], 1 / step);
  }

  double warmup_steps_;
};

// Follow the regularised leader, of McMahan and others (2013).
class Ftrl final : public ComposedRule {
 public:
  explicit Ftrl(Settings& settings)
      : power_(-settings.number("learning_rate_power", -0.5)),
        first_sum_(settings.number("initial_accumulator_value", 0.1)),
        l1_(settings.number("l1_regularization_strength", 0)),
        l2_(settings.number("l2_regularization_strength", 0)),
        shrinkage_(settings.number("l2_shrinkage_regularization_strength", 0)),
        beta_(settings.number("beta", 0)) {}

  int slot_count() const override { return 2; }
  void clear(int slot, const at::Tensor& state, const at::Tensor& /*weights*/) const override {
    state.fill_(slot == 0 ? first_sum_ : 0);
  }

 private:
  void apply(const Update& piece) const override {
    const at::Tensor before = piece.slots[0].pow(power_);
    const at::Tensor now = piece.slots[0].addcmul_(piece.gradients, piece.gradients).pow(power_);
    const at::Tensor& linear = piece.slots[1]
                                   .add_(piece.gradients.add_(piece.weights, 2 * shrinkage_))
                                   .addcmul_(before.sub_(now), piece.weights, 1 / piece.rate);
    piece.weights.copy_(
        linear.clamp(-l1_, l1_).sub_(linear).div_(now.add_(beta_).div_(piece.rate).add_(2 * l2_)));
  }

  double power_;
  double first_sum_;
  double l1_;
  double l2_;
  double shrinkage_;
  double beta_;
};

class Lion final : public ComposedRule {
 public:
  explicit Lion(Settings& settings)
      : beta_1_(settings.number("beta_1", 0.9)), beta_2_(settings.fraction("beta_2", 0.99)) {}

  int slot_count() const override { return 1; }

 private:
  void apply(const Update& piece) const override {
    piece.weights.sub_(piece.slots[0].lerp(piece.gradients, 1 - beta_1_).sign_(), piece.rate);
    piece.slots[0].lerp_(piece.gradients, 1 - beta_2_);
  }

  double beta_1_;
  double beta_2_;
};

}  // namespace

std::shared_ptr<const UpdateRule> make_adadelta(Settings& settings) {
  return std::make_shared<Adadelta>(settings);
}

std::shared_ptr<const UpdateRule> make_adagrad(Settings& settings) {
  return std::make_shared<Adagrad>(settings);
}

std::shared_ptr<const UpdateRule> make_adamax(Settings& settings) {
  return std::make_shared<Adamax>(settings);
}

std::shared_ptr<const UpdateRule> make_ftrl(Settings& settings) {
  return std::make_shared<Ftrl>(settings);
}

std::shared_ptr<const UpdateRule> make_lion(Settings& settings) {
  return std::make_shared<Lion>(settings);
}

std::shared_ptr<const UpdateRule> make_nadam(Settings& settings) {
  return std::make_shared<Nadam>(settings);
}

std::shared_ptr<const UpdateRule> make_schedule_free_adamw(Settings& settings) {
  return std::make_shared<ScheduleFreeAdamW>(settings);
}

}  // namespace abreast::engine
