#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

namespace abreast::engine::testing {

// Checks a property on random cases, the same ones in every run.
template <typename Property>
::testing::AssertionResult always(Property property, int cases = 200) {
  rc::detail::TestParams parameters;
  parameters.maxSuccess = cases;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters);
  if (result.template is<rc::detail::SuccessResult>()) return ::testing::AssertionSuccess();
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  return ::testing::AssertionFailure() << message.str();
}

// From `low` to `high` inclusive, whatever size RapidCheck has got to.
inline int64_t pick(int64_t low, int64_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

}  // namespace abreast::engine::testing
