#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace abreast::engine {

// Why a job failed. The values are the program's exit statuses.
enum class Failure {
  internal = 1,
  input = 2,
  memory = 3,
  device = 4,
  not_finite = 5,
  user = 6,  // in code that the user wrote
};

// The message says what failed, where, and what was expected and found. The hint says what to do.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  Error(Failure failure, fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)), failure_(failure) {}

  Error with_hint(std::string hint) && {
    hint_ = std::move(hint);
    return std::move(*this);
  }

  Failure failure() const { return failure_; }
  const std::string& hint() const { return hint_; }

 private:
  Failure failure_;
  std::string hint_;
};

template <typename... Args>
Error bad_input(fmt::format_string<Args...> format, Args&&... args) {
  return {Failure::input, format, std::forward<Args>(args)...};
}

template <typename... Args>
Error internal_error(fmt::format_string<Args...> format, Args&&... args) {
  return {Failure::internal, format, std::forward<Args>(args)...};
}

// An exception that passes through Python comes back as its text alone. So whoever throws one into
// a user's code notes it first, and whoever catches the text can have the original.
void remember_current_exception();
void rethrow_if_remembered(std::string_view text);

// The text for errno's current value.
std::string errno_text();

// Returns `result`, or throws an internal error that names `call` if it is negative.
template <typename T>
T check_system(T result, const char* call) {
  if (result < 0) throw internal_error("{} failed: {}", call, errno_text());
  return result;
}

}  // namespace abreast::engine
