#include "runtime/sharding/absent_memory.h"

#include <unistd.h>

#include <csignal>
#include <mutex>
#include <string_view>

namespace abreast::engine::sharding {
namespace {

// A storage that is not whole claims an address in this range, at which nothing is ever mapped.
// LibTorch refuses a null pointer before it would ask the storage to gather itself.
constexpr uintptr_t kAbsentBegin = uintptr_t{0xab} << 36;
constexpr uintptr_t kAbsentEnd = kAbsentBegin + (uintptr_t{1} << 40);

// LibTorch has no hook for a read-only pointer, so all that can be done is to explain the crash.
void explain_absent_reads() {
  static struct sigaction earlier = {};
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  action.sa_sigaction = [](int, siginfo_t* info, void*) {
    constexpr std::string_view kMessage =
        "error: compiled code read the memory of a tensor that lies on several devices\n"
        "hint: call that code through abreast.per_sample, or give it abreast.whole(tensor)\n";
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    if (address >= kAbsentBegin && address < kAbsentEnd)
      std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    sigaction(SIGSEGV, &earlier, nullptr);
    std::raise(SIGSEGV);
  };
  sigaction(SIGSEGV, &action, &earlier);
}

// Older releases of LibTorch cannot be told to call back before they hand out a pointer.
template <typename Storage>
constexpr bool kHasMaterializer = requires(Storage& storage) { storage.clear_materializer(); };

template <typename Storage>
void set_if_supported(Storage& storage, void (*materialize)(c10::StorageImpl*)) {
  if constexpr (kHasMaterializer<Storage>)
    materialize != nullptr ? storage.set_materializer(materialize) : storage.clear_materializer();
}

}  // namespace

at::DataPtr absent_pointer(c10::Device device) {
  static std::once_flag once;
  std::call_once(once, explain_absent_reads);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {kHasMaterializer<c10::StorageImpl> ? reinterpret_cast<void*>(kAbsentBegin) : nullptr,
          device};
}

void set_materializer(c10::StorageImpl& storage, void (*materialize)(c10::StorageImpl*)) {
  set_if_supported(storage, materialize);
}

}  // namespace abreast::engine::sharding
