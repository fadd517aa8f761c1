#include "train/modules/differentiable.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/error.h"
#include "runtime/sharding/boundary.h"
#include "runtime/sharding/gradient_hook.h"
#include "runtime/sharding/work_meter.h"

namespace abreast::engine {
namespace {

using torch::autograd::AutogradContext;

struct Kept final : torch::CustomClassHolder {
  OperationUse use;
  size_t weights = 0;
};

Tensors gathered(std::string_view operation, at::TensorList weights) {
  Tensors plain;
  for (const at::Tensor& weight : weights) plain.push_back(sharding::whole(weight, operation));
  return plain;
}

Tensors differentiate_again(const OperationUse& use, Tensors given, const at::Tensor& gradient) {
  const sharding::RowAxes shared{std::nullopt};
  if (use.samples) {
    std::ranges::copy(sharding::enter_rows(*use.samples, {given.begin() + 1, given.end()}, shared),
                      given.begin() + 1);
  }
  Tensors wanted;
  std::ranges::copy_if(given, std::back_inserter(wanted), &at::Tensor::requires_grad);
  const Tensors found = torch::autograd::grad({use.plain(given)}, wanted, {gradient},
                                              /*retain_graph=*/true, /*create_graph=*/true);
  Tensors gradients;
  auto next = found.begin();
  for (const at::Tensor& tensor : given)
    gradients.push_back(tensor.requires_grad() ? *next++ : at::Tensor());
  if (use.samples) {
    std::ranges::copy(
        sharding::leave_rows(*use.samples, {gradients.begin() + 1, gradients.end()}, shared),
        gradients.begin() + 1);
  }
  return gradients;
}

// Saved: the input, the weights, and then the operation's own.
struct Applied final : torch::autograd::Function<Applied> {
  static at::Tensor forward(AutogradContext* context, at::TensorList tensors, OperationUse* use) {
    Call& call = use->call;
    call.parameters = gathered(use->name, tensors.slice(1));
    const sharding::OwnProduct counted(use->name, use->flops);
    const at::Tensor output = use->operation->forward(call, {tensors.front()}).front();

    Tensors saved = tensors.vec();
    std::ranges::move(std::exchange(call.saved, {}), std::back_inserter(saved));
    context->save_for_backward(saved);
    call.parameters.clear();
    auto kept = c10::make_intrusive<Kept>();
    std::tie(kept->use, kept->weights) = std::pair(*use, tensors.size() - 1);
    context->saved_data["use"] = c10::IValue::make_capsule(kept);
    return output.variable_data();  // no view, so that the user may change it in place
  }

  static Tensors backward(AutogradContext* context, const Tensors& given) try {
    // The code after this may have met a sharded tensor, even if this ran whole.
    const at::Tensor arriving = sharding::gather_differentiably(given.front());
    const auto kept =
        c10::static_intrusive_pointer_cast<Kept>(context->saved_data["use"].toCapsule());
    const Tensors saved = context->get_saved_variables();
    const auto own = saved.begin() + 1 + static_cast<int64_t>(kept->weights);
    Tensors gradients = c10::GradMode::is_enabled()
                            ? differentiate_again(kept->use, {saved.begin(), own}, arriving)
                            : differentiate(kept->use, saved.front(), {saved.begin() + 1, own},
                                            {own, saved.end()}, arriving);
    gradients.emplace_back();  // of the use
    return gradients;
  } catch (const Error&) {
    remember_current_exception();
    throw;
  }

  static Tensors differentiate(const OperationUse& use, const at::Tensor& input,
                               const Tensors& weights, const Tensors& saved,
                               const at::Tensor& gradient) {
    Call call = use.call;
    std::tie(call.parameters, call.saved) = std::pair(gathered(use.name, weights), saved);
    Tensors gradients(1 + weights.size());
    const bool learns = std::ranges::any_of(weights, &at::Tensor::requires_grad);
    for (size_t i = 0; i < weights.size(); ++i) {
      // If it can, a weight's gradient, which is often the largest tensor of a step, never exists
      // twice.
      at::Tensor sum =
          learns ? sharding::terms_for(weights[i], use.samples.has_value()) : at::Tensor();
      if (learns && !sum.defined())
        sum = gradients[1 + i] = weights[i].new_zeros(weights[i].sizes());
      call.gradients.push_back(sum);
    }
    const sharding::OwnProduct counted(use.name, 2 * use.flops);
    if (use.samples && use.samples->partition->own().empty()) {
      gradients.front() = input.new_zeros(input.sizes());
    } else {
      gradients.front() = use.operation->backward(call, {gradient}).front();
    }
    for (at::Tensor& term : std::span(gradients).subspan(1)) {
      if (use.samples && term.defined())
        term = sharding::make_partial(term, use.samples->partition);
    }
    return gradients;
  }
};

}  // namespace

at::Tensor apply_differentiably(OperationUse& use, const at::Tensor& input,
                                const Tensors& weights) {
  Tensors tensors{input};
  tensors.insert(tensors.end(), weights.begin(), weights.end());
  use.call.backward_follows =
      c10::GradMode::is_enabled() && std::ranges::any_of(tensors, &at::Tensor::requires_grad);
  use.call.wants_gradient = {input.requires_grad()};
  return Applied::apply(at::TensorList(tensors), &use);
}

}  // namespace abreast::engine
