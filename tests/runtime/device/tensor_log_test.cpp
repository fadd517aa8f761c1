#include "runtime/device/tensor_log.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

namespace abreast::engine {
namespace {

constexpr int64_t kBudget = 100;

TEST(TensorLog, RestoresSmallTensorsAndThoseThatItMustCopy) {
  const at::Tensor small = at::arange(4.0);
  const at::Tensor large = at::arange(1000.0);
  TensorLog log;
  log.record({{small}, {small.view({2, 2})}, {large, TensorLog::Care::copy}}, kBudget);
  small.add_(1);
  large.zero_();
  ASSERT_TRUE(log.roll_back());
  EXPECT_TRUE(small.equal(at::arange(4.0)));
  EXPECT_TRUE(large.equal(at::arange(1000.0)));
}

TEST(TensorLog, ChangesNothingOnceALargeTensorHasChanged) {
  const std::vector<std::function<void(const at::Tensor&)>> changes{
      [](const at::Tensor& tensor) { tensor[7].add_(1); },
      [](const at::Tensor& tensor) { tensor.variable_data().mul_(1.1); },
      [](const at::Tensor& tensor) { tensor.set_data(tensor.clone()); }};
  for (const auto& change : changes) {
    const at::Tensor small = at::ones({1});
    const at::Tensor large = at::ones({1000});
    TensorLog log;
    log.record({{small}, {large}}, kBudget);
    small.add_(1);
    change(large);
    EXPECT_FALSE(log.roll_back());
    EXPECT_EQ(small.item<float>(), 2);
  }
}

}  // namespace
}  // namespace abreast::engine
