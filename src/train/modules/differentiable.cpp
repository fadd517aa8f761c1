#include "train/modules/differentiable.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/error.h"
#include "train/modules/replica_context.h"

namespace abreast::engine {
namespace {

using torch::autograd::AutogradContext;

struct Kept final : torch::CustomClassHolder {
  OperationUse use;
  size_t weights = 0;
};

// If it can, a weight's gradient, which is often the largest tensor of a step, never exists twice.
bool can_add_in_place(const at::Tensor& weight) {
  const ReplicaContext* context = ReplicaScope::current();
  return context != nullptr && context->adds_in_place && weight.is_leaf() &&
         weight.grad().defined() && weight.grad().is_contiguous() &&
         torch::autograd::impl::hooks(weight).empty();
}

Tensors differentiate_again(const OperationUse& use, const Tensors& given,
                            const at::Tensor& gradient) {
  if (!use.plain) {
    throw Error(Failure::user, "batch normalisation over several devices has no second derivative")
        .with_hint("use --batch-norm local, or another normalisation");
  }
  Tensors wanted;
  std::ranges::copy_if(given, std::back_inserter(wanted), &at::Tensor::requires_grad);
  const Tensors found = torch::autograd::grad({use.plain(given)}, wanted, {gradient},
                                              /*retain_graph=*/true, /*create_graph=*/true);
  Tensors gradients;
  auto next = found.begin();
  for (const at::Tensor& tensor : given)
    gradients.push_back(tensor.requires_grad() ? *next++ : at::Tensor());
  return gradients;
}

// Saved: the input if `plain` may need it, the weights, and then the operation's own.
struct Applied final : torch::autograd::Function<Applied> {
  static at::Tensor forward(AutogradContext* context, at::TensorList tensors, OperationUse* use) {
    Call& call = use->call;
    call.parameters = tensors.slice(1).vec();
    call.parameters.insert(call.parameters.end(), use->state.begin(), use->state.end());
    Tensors inputs{tensors.front()};
    inputs.insert(inputs.end(), use->more_inputs.begin(), use->more_inputs.end());
    if (!use->has_samples) use->operation->forward_without_samples(call);
    const at::Tensor output =
        use->has_samples ? use->operation->forward(call, inputs).front() : inputs.front().clone();

    Tensors saved = tensors.vec();
    if (!use->plain) saved.front() = at::Tensor();
    std::ranges::move(std::exchange(call.saved, {}), std::back_inserter(saved));
    context->save_for_backward(saved);
    call.parameters.clear();
    auto kept = c10::make_intrusive<Kept>();
    std::tie(kept->use, kept->weights) = std::pair(*use, tensors.size() - 1);
    context->saved_data["use"] = c10::IValue::make_capsule(kept);
    return output.variable_data();  // no view, so that the user may change it in place
  }

  static Tensors backward(AutogradContext* context, const Tensors& arriving) try {
    const auto kept =
        c10::static_intrusive_pointer_cast<Kept>(context->saved_data["use"].toCapsule());
    const Tensors saved = context->get_saved_variables();
    const auto own = saved.begin() + 1 + static_cast<int64_t>(kept->weights);
    Tensors gradients = c10::GradMode::is_enabled()
                            ? differentiate_again(kept->use, {saved.begin(), own}, arriving.front())
                            : differentiate(kept->use, {saved.begin() + 1, own}, {own, saved.end()},
                                            arriving.front());
    gradients.emplace_back();  // of the use
    return gradients;
  } catch (const Error&) {
    remember_current_exception();
    throw;
  }

  static Tensors differentiate(const OperationUse& use, const Tensors& weights,
                               const Tensors& saved, const at::Tensor& gradient) {
    Call call = use.call;
    std::tie(call.parameters, call.saved) = std::tie(weights, saved);
    Tensors gradients(1 + weights.size());
    if (!use.has_samples) {
      use.operation->backward_without_samples(call);
      gradients.front() = gradient.new_zeros(gradient.sizes());
      return gradients;
    }
    const bool learns = std::ranges::any_of(weights, &at::Tensor::requires_grad);
    for (size_t i = 0; i < weights.size(); ++i) {
      const at::Tensor& weight = weights[i];
      if (learns && can_add_in_place(weight)) {
        call.gradients.push_back(weight.grad());
        torch::autograd::impl::bump_version(weight.grad());
      } else {
        call.gradients.push_back(gradients[1 + i] =
                                     learns ? weight.new_zeros(weight.sizes()) : at::Tensor());
      }
    }
    gradients.front() = use.operation->backward(call, {gradient}).front();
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
