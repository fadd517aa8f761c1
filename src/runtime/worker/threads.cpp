#include "runtime/worker/threads.h"

#include <c10/util/Type.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/helper_thread.h"
#include "base/text.h"
#include "core/hardware/host.h"

namespace abreast::engine {
namespace {

// How the names of helpers begin. These libraries name some of their threads themselves.
constexpr std::array kHelperNames{kHelperThreadPrefix, "cuda",  "NCCL",
                                  "pt_nccl",           "gloo_", "pt_gloo"};

struct ThreadState {
  int id = 0;
  bool waits_for_thread = false;
  std::string switches;  // which change whenever it runs

  bool operator==(const ThreadState&) const = default;
};

// The text has a system call's number and its arguments; see proc(5).
bool is_untimed_private_wait(const std::string& system_call) {
  const std::vector<std::string> words = split(system_call, ' ');
  if (words.size() < 5 || parse_number<int>(words[0]) != SYS_futex) return false;
  const auto operation = std::stoul(words[2], nullptr, 16) & ~FUTEX_CLOCK_REALTIME;
  return words[4] == "0x0" &&
         (operation == FUTEX_WAIT_PRIVATE || operation == FUTEX_WAIT_BITSET_PRIVATE);
}

// All but the helpers.
std::vector<ThreadState> program_threads() {
  std::vector<ThreadState> threads;
  for (const Path& folder : std::filesystem::directory_iterator("/proc/self/task")) {
    const int id = std::stoi(folder.filename());
    const std::string name = read_word(folder / "comm");
    const auto is_named = [&](const char* start) { return name.starts_with(start); };
    if (id != getpid() && std::ranges::any_of(kHelperNames, is_named)) continue;
    const std::string status = read_word(folder / "status");
    threads.push_back({id, is_untimed_private_wait(read_word(folder / "syscall")),
                       status.substr(std::min(status.find("voluntary_ctxt"), status.size()))});
  }
  return threads;
}

std::array<void*, 64> traced_frames;
std::atomic<int> traced_count;

// Has a thread trace its own stack, in a signal's handler.
std::vector<void*> trace(int thread) {
  const int signal = SIGRTMAX - 3;
  backtrace(traced_frames.data(), 1);  // the first call loads a library, as a handler must not
  struct sigaction action = {};
  action.sa_handler = [](int) {
    traced_count = backtrace(traced_frames.data(), traced_frames.size());
  };
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
  traced_count = 0;
  tgkill(getpid(), thread, signal);
  // A thread that waits for a disk takes no signal.
  for (int tries = 0; tries < 20 && traced_count == 0; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  constexpr int kHandlerFrames = 2;
  std::vector<void*> frames(traced_frames.begin(), traced_frames.begin() + traced_count);
  frames.erase(frames.begin(), frames.begin() + std::min<int>(kHandlerFrames, traced_count));
  return frames;
}

std::string describe_frames(const std::vector<void*>& frames) {
  constexpr size_t kMostLines = 12;
  constexpr size_t kLongestName = 120;
  std::vector<std::string> lines;
  for (void* frame : frames) {
    Dl_info info{};
    if (dladdr(frame, &info) == 0 || lines.size() == kMostLines) continue;
    const std::string name = info.dli_sname != nullptr ? c10::demangle(info.dli_sname) : "...";
    const std::string line = fmt::format("  {} in {}\n", name.substr(0, kLongestName),
                                         Path(info.dli_fname).filename().string());
    if (lines.empty() || lines.back() != line) lines.push_back(line);
  }
  return lines.empty() ? "  (it is in the kernel)\n" : fmt::format("{}", fmt::join(lines, ""));
}

}  // namespace

StartingHelpers::StartingHelpers() : name_(read_word("/proc/thread-self/comm")) {
  name_helper_thread("device");
}

StartingHelpers::~StartingHelpers() {
  pthread_setname_np(pthread_self(), name_.c_str());
}

// The threads are read one after another, so it takes two readings to show that none has run.
bool is_deadlocked() {
  const std::vector<ThreadState> threads = program_threads();
  if (!std::ranges::all_of(threads, &ThreadState::waits_for_thread)) return false;
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  return program_threads() == threads;
}

int interpreter_stack_file() {
  static const Descriptor file = anonymous_file("abreast-stacks");
  return file.get();
}

std::string describe_stacks() {
  constexpr int kMostThreads = 4;
  const int file = interpreter_stack_file();
  check_system(ftruncate(file, 0), "ftruncate");
  lseek(file, 0, SEEK_SET);
  raise(kInterpreterStackSignal);
  std::string text = read_text(descriptor_path(file)).value_or("");
  int shown = 0;
  for (const ThreadState& thread : program_threads()) {
    if ((thread.waits_for_thread && thread.id != getpid()) || ++shown > kMostThreads) continue;
    text += fmt::format("C++ stack of thread {} (most recent call first):\n{}", thread.id,
                        describe_frames(trace(thread.id)));
  }
  return std::string(trim(text));
}

}  // namespace abreast::engine
