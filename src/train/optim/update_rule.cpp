#include "train/optim/update_rule.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>

#include <algorithm>
#include <cmath>

#include "kernels/optimizers.h"

namespace abreast::engine {
namespace {

kernels::Update raw(const Update& update, double rate) {
  return {.size = update.weights.numel(),
          .weights = update.weights.data_ptr<float>(),
          .gradients = update.gradients.data_ptr<float>(),
          .rate = static_cast<float>(rate),
          .decay = static_cast<float>(update.decay)};
}

float* slot_if(bool present, const Update& update, size_t index) {
  return present ? update.slots[index].data_ptr<float>() : nullptr;
}

void decay_weights(const Update& update) {
  if (update.decay != 0) update.weights.mul_(1 - update.decay);
}

class Sgd final : public UpdateRule {
 public:
  explicit Sgd(Settings& settings)
      : momentum_(settings.number("momentum", 0)), nesterov_(settings.flag("nesterov", false)) {
    if (momentum_ < 0 || momentum_ > 1) throw settings.unsupported("momentum");
  }

  int slot_count() const override { return momentum_ != 0 ? 1 : 0; }

  void apply_on_cpu(const Update& update) const override {
    kernels::sgd(raw(update, update.rate), {.momentum = static_cast<float>(momentum_),
                                            .nesterov = nesterov_,
                                            .velocity = slot_if(momentum_ != 0, update, 0)});
  }

  void apply_with_libtorch(const Update& update) const override {
    decay_weights(update);
    if (momentum_ == 0) {
      update.weights.sub_(update.gradients, update.rate);
      return;
    }
    // Keras keeps the rate inside the velocity, and LibTorch outside.
    at::_fused_sgd_(update.weights, update.gradients.mul_(-update.rate), update.slots,
                    /*weight_decay=*/0, momentum_, /*lr=*/-1, /*dampening=*/0, nesterov_,
                    /*maximize=*/false, /*is_first_step=*/false);
  }

 private:
  double momentum_;
  bool nesterov_;
};

class Adam final : public UpdateRule {
 public:
  explicit Adam(Settings& settings)
      : beta_1_(settings.fraction("beta_1", 0.9)),
        beta_2_(settings.fraction("beta_2", 0.999)),
        epsilon_(settings.number("epsilon", 1e-7)),
        amsgrad_(settings.flag("amsgrad", false)) {}

  int slot_count() const override { return amsgrad_ ? 3 : 2; }

  void apply_on_cpu(const Update& update) const override {
    kernels::adam(raw(update, corrected_rate(update)),
                  {.mean_rate = static_cast<float>(1 - beta_1_),
                   .square_rate = static_cast<float>(1 - beta_2_),
                   .epsilon = static_cast<float>(epsilon_),
                   .mean = slot_if(true, update, 0),
                   .square = slot_if(true, update, 1),
                   .largest_square = slot_if(amsgrad_, update, 2)});
  }

  // Keras adds epsilon before it corrects for bias, and LibTorch after. Told that the step is a
  // very late one, LibTorch corrects nothing, and Keras' correction can go into the rate.
  void apply_with_libtorch(const Update& update) const override {
    const double rate = corrected_rate(update);
    const at::Tensor late_step = update.weights.new_full({}, 1e30, at::kFloat);
    at::_fused_adamw_(update.weights, update.gradients, update.slots[0], update.slots[1],
                      at::TensorList(update.slots).slice(2), late_step, rate, beta_1_, beta_2_,
                      /*weight_decay=*/rate == 0 ? 0 : update.decay / rate, epsilon_, amsgrad_,
                      /*maximize=*/false);
  }

 private:
  double corrected_rate(const Update& update) const {
    return update.rate * std::sqrt(unbiased(beta_2_, update.iteration)) /
           unbiased(beta_1_, update.iteration);
  }

  double beta_1_;
  double beta_2_;
  double epsilon_;
  bool amsgrad_;
};

class Rmsprop final : public UpdateRule {
 public:
  explicit Rmsprop(Settings& settings)
      : rho_(settings.fraction("rho", 0.9)),
        momentum_(settings.fraction("momentum", 0)),
        epsilon_(settings.number("epsilon", 1e-7)),
        centered_(settings.flag("centered", false)) {}

  int slot_count() const override { return 1 + (momentum_ != 0 ? 1 : 0) + (centered_ ? 1 : 0); }

  void apply_on_cpu(const Update& update) const override {
    kernels::rmsprop(raw(update, update.rate),
                     {.square_rate = static_cast<float>(1 - rho_),
                      .momentum = static_cast<float>(momentum_),
                      .epsilon = static_cast<float>(epsilon_),
                      .square = slot_if(true, update, 0),
                      .velocity = slot_if(momentum_ != 0, update, 1),
                      .mean = slot_if(centered_, update, update.slots.size() - 1)});
  }

  // LibTorch has no fused RMSprop, so this is a few kernels over the whole bucket.
  void apply_with_libtorch(const Update& update) const override {
    const at::Tensor& gradients = update.gradients;
    const at::Tensor scale =
        update.slots[0].mul_(rho_).addcmul_(gradients, gradients, 1 - rho_).add(epsilon_);
    if (centered_) {
      const at::Tensor& mean = update.slots.back().lerp_(gradients, 1 - rho_);
      scale.addcmul_(mean, mean, -1);
    }
    decay_weights(update);
    if (momentum_ == 0) {
      update.weights.addcdiv_(gradients, scale.sqrt_(), -update.rate);
      return;
    }
    update.weights.sub_(
        update.slots[1].mul_(momentum_).addcdiv_(gradients, scale.sqrt_(), update.rate));
  }

 private:
  double rho_;
  double momentum_;
  double epsilon_;
  bool centered_;
};

}  // namespace

Update Update::part(Range elements) const {
  Update part = *this;
  const auto narrow = [&](at::Tensor& flat) { flat = flat.slice(0, elements.begin, elements.end); };
  narrow(part.weights);
  narrow(part.gradients);
  std::ranges::for_each(part.slots, narrow);
  return part;
}

double unbiased(double beta, int64_t iteration) {
  return 1 - std::pow(static_cast<float>(beta), static_cast<double>(iteration));
}

std::shared_ptr<const UpdateRule> make_sgd(Settings& settings) {
  return std::make_shared<Sgd>(settings);
}

std::shared_ptr<const UpdateRule> make_adam(Settings& settings) {
  return std::make_shared<Adam>(settings);
}

std::shared_ptr<const UpdateRule> make_rmsprop(Settings& settings) {
  return std::make_shared<Rmsprop>(settings);
}

}  // namespace abreast::engine
