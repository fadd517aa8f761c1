// NVML for a host with two cards, the second of which has another user. With TEST_NVML=stuck it
// never answers, and with TEST_NVML=mismatch it fails.

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

struct ProcessInfo {
  unsigned process;
  uint64_t bytes;
};

std::array<int, 2> cards{0, 1};

int write_text(char* text, unsigned size, const char* value) {
  std::snprintf(text, size, "%s", value);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() {
  const char* set = std::getenv("TEST_NVML");
  const std::string_view mode = set == nullptr ? "" : set;
  if (mode == "stuck") pause();
  return mode == "mismatch" ? 18 : 0;
}

const char* nvmlErrorString(int /*status*/) {
  return "Driver/library version mismatch";
}

int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  return write_text(text, size, "580.65");
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = cards.size();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int** handle) {
  *handle = &cards.at(index);
  return 0;
}

int nvmlDeviceGetName(int* /*handle*/, char* text, unsigned size) {
  return write_text(text, size, "Tesla T4");
}

int nvmlDeviceGetComputeRunningProcesses(const int* handle, unsigned* count, ProcessInfo* users) {
  *count = *handle;
  *users = {4242, uint64_t{3} << 30};
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
