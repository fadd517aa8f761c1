#include "agent/supervisor/process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "agent/supervisor/signals.h"
#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

std::vector<char*> pointers(const std::vector<std::string>& strings) {
  std::vector<char*> result;
  result.reserve(strings.size() + 1);
  for (const std::string& text : strings) result.push_back(const_cast<char*>(text.c_str()));
  result.push_back(nullptr);
  return result;
}

std::vector<std::string> merged_environment(const std::vector<std::string>& replacements) {
  std::vector<std::string> merged = replacements;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view ours = *entry;
    const auto replaces = [&](const std::string& other) {
      return other.starts_with(ours.substr(0, ours.find('=') + 1));
    };
    if (std::ranges::none_of(replacements, replaces)) merged.emplace_back(ours);
  }
  return merged;
}

pid_t spawn(const ProcessSpec& spec) {
  if (access(spec.command.front().c_str(), X_OK) != 0) {
    throw internal_error("cannot start {}: {}", spec.command.front(), errno_text());
  }
  const std::vector<std::string> environment = merged_environment(spec.environment);
  const std::vector<char*> variables = pointers(environment);
  const std::vector<char*> arguments = pointers(spec.command);
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (const int core : spec.cores) CPU_SET(core, &cores);

  const pid_t parent = getpid();
  const pid_t child = check_system(fork(), "fork");
  if (child != 0) return child;

  // From here to exec, system calls only: another thread may have held malloc's lock at the fork.
  bool ready = prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
               (spec.cores.empty() || sched_setaffinity(0, sizeof cores, &cores) == 0);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    ready = ready && std::signal(number, SIG_IGN) != SIG_ERR;
  }
  for (const int descriptor : spec.descriptors) ready = ready && fcntl(descriptor, F_SETFD, 0) == 0;
  if (ready) execve(arguments.front(), arguments.data(), variables.data());
  _exit(127);
}

// The fields after the program's name, from the third on; see proc(5).
std::vector<std::string> stat_fields(const std::string& folder) {
  const std::string text = read_text(folder + "/stat").value_or("");
  return split(trim(text.substr(text.rfind(')') + 1)), ' ');
}

}  // namespace

Process::Process(const ProcessSpec& spec) : pid_(spawn(spec)) {}

std::string describe_end(int wait_status) {
  return WIFSIGNALED(wait_status) ? "was killed by " + signal_name(WTERMSIG(wait_status))
                                  : fmt::format("exited with status {}", WEXITSTATUS(wait_status));
}

char state_of(pid_t process) {
  return stat_fields(fmt::format("/proc/{}", process)).front()[0];
}

bool Process::is_starved(int thread) const {
  const std::string state = stat_fields(fmt::format("/proc/{}/task/{}", pid_, thread)).front();
  return state == "R" || state == "D";
}

Process::Activity Process::activity() const {
  const std::vector<std::string> fields = stat_fields(fmt::format("/proc/{}", pid_));
  if (status_ || fields.size() < 13) return {};
  Activity activity{.is_stopped = fields[0] == "T" || fields[0] == "t"};
  for (const int field : {10, 12, 14, 15}) {
    activity.work += parse_number<int64_t>(fields[field - 3]).value_or(0);
  }
  return activity;
}

std::optional<int> Process::poll() {
  if (int status = 0; !status_ && waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
  return status_;
}

// The number of a child that has not been waited for cannot be reused. This asks the kernel, since
// a Python program around the supervisor may have waited for the child behind our back.
void Process::kill() {
  siginfo_t info{};
  if (!poll() && waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) == 0)
    ::kill(pid_, SIGKILL);
}

}  // namespace abreast::engine
