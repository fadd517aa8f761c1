#pragma once

#include <gmock/gmock.h>

#include <string>

#include "base/error.h"

namespace abreast::engine::testing {

// Matches a callable that throws this kind of Error, with `text` in its message.
inline auto fails_with(Failure failure, const std::string& text) {
  return ::testing::Throws<Error>(
      ::testing::AllOf(::testing::Property(&Error::failure, failure),
                       ::testing::Property(&Error::what, ::testing::HasSubstr(text))));
}

inline auto refuses(const std::string& text) {
  return fails_with(Failure::input, text);
}

}  // namespace abreast::engine::testing
