#include "apps/cli/run.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/text.h"

namespace abreast::engine {
namespace {

std::atomic<pid_t> child = 0;
std::atomic<int> caught = 0;

// The program may have had this signal already, as one of the group, and a second Ctrl-C would make
// it exit without saving. SIGTERM is harmless twice.
void pass_on(int number, siginfo_t* info, void* /*context*/) {
  caught = number;
  if (info->si_code != SI_KERNEL) kill(child, SIGTERM);
}

pid_t start(std::vector<std::string> program) {
  std::vector<char*> arguments(program.size() + 1);
  std::ranges::transform(program, arguments.begin(), [](std::string& word) { return word.data(); });
  const pid_t parent = getpid();
  if (const pid_t started = check_system(fork(), "fork"); started != 0) return started;
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent)
    execvp(arguments.front(), arguments.data());
  fmt::print(stderr, "error: cannot run {}: {}\n", program.front(), errno_text());
  note_outer_status(static_cast<int>(Failure::input));
  _exit(EXIT_FAILURE);
}

}  // namespace

int run_program(const Invocation& invocation) {
  const Descriptor receipt = anonymous_file("abreast-receipt");
  setenv(kOuterVariable, outer_text(invocation.written, receipt.get()).c_str(), /*overwrite=*/1);
  child = start(invocation.program);
  unsetenv(kOuterVariable);
  struct sigaction action = {};
  action.sa_sigaction = pass_on;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
  // The child is left a zombie, so that its number is not reused while pass_on() may signal it.
  siginfo_t ending{};
  check_system(waitid(P_PID, child, &ending, WEXITED | WNOWAIT), "waitid");
  const bool has_succeeded = ending.si_code == CLD_EXITED && ending.si_status == 0;

  const std::optional<int> noted =
      parse_number<int>(read_text(descriptor_path(receipt.get())).value_or(""));
  if (has_succeeded && !noted) {
    throw bad_input("{} ended without starting a job, so the options had no effect",
                    invocation.program.front())
        .with_hint(
            "it must call abreast.fit, abreast.start or abreast.Loop, or make an abreast::Trainer");
  }
  if (has_succeeded) return 0;
  if (caught != 0) return 128 + caught;
  return noted.value_or(0) != 0 ? *noted : static_cast<int>(Failure::user);
}

}  // namespace abreast::engine
