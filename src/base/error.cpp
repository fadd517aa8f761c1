#include "base/error.h"

#include <cerrno>
#include <exception>
#include <system_error>

namespace abreast::engine {
namespace {

thread_local std::exception_ptr remembered;

}  // namespace

void remember_current_exception() {
  remembered = std::current_exception();
}

void rethrow_if_remembered(std::string_view text) {
  try {
    if (remembered) std::rethrow_exception(remembered);
  } catch (const std::exception& error) {
    if (text.find(error.what()) != std::string_view::npos) throw;
  }
}

std::string errno_text() {
  return std::generic_category().message(errno);
}

}  // namespace abreast::engine
