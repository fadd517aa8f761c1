#include "runtime/sharding/gradient_hook.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

namespace abreast::engine::sharding {
namespace {

namespace autograd = torch::autograd;

struct DivertingHook final : autograd::FunctionPreHook {
  explicit DivertingHook(std::weak_ptr<GradientSink> sink) : sink(std::move(sink)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override try {
    const std::shared_ptr<GradientSink> taker = sink.lock();
    if (!taker || !taker->accepts()) return gradients;
    taker->add(gradients.front());
    return {at::Tensor()};
  } catch (const Error&) {
    remember_current_exception();
    throw;
  }

  std::weak_ptr<GradientSink> sink;
};

}  // namespace

std::shared_ptr<void> divert_gradients(const at::Tensor& leaf, std::shared_ptr<GradientSink> sink) {
  // A leaf does not keep its accumulator alive.
  auto accumulator = autograd::impl::grad_accumulator(leaf);
  accumulator->add_pre_hook(std::make_unique<DivertingHook>(sink));
  auto both = std::pair(std::move(accumulator), std::move(sink));
  return std::make_shared<decltype(both)>(std::move(both));
}

at::Tensor terms_for(const at::Tensor& weight, bool is_from_own_rows) {
  // autograd.grad() and backward(inputs=...) list the nodes that they want.
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  if (!weight.is_leaf() || !weight.requires_grad() || (wanted != nullptr && !wanted->empty()) ||
      !autograd::impl::hooks(weight).empty()) {
    return {};
  }
  const auto accumulator = autograd::impl::try_get_grad_accumulator(weight);
  if (!accumulator) return {};
  for (const auto& hook : accumulator->pre_hooks()) {
    const auto* ours = dynamic_cast<const DivertingHook*>(hook.get());
    if (ours == nullptr) return {};
    const std::shared_ptr<GradientSink> sink = ours->sink.lock();
    if (sink && (is_from_own_rows || sink->is_only_rank()) && sink->accepts()) return sink->terms();
  }
  return {};
}

}  // namespace abreast::engine::sharding
