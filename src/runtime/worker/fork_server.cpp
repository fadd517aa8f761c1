#include "runtime/worker/fork_server.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/file.h"
#include "core/hardware/host.h"
#include "core/job/fork_request.h"

namespace abreast::engine {
namespace {

// Like fork(), but the new process is the supervisor's child, which adopts orphans meanwhile. It
// returns -1 after a failure.
pid_t fork_for(pid_t supervisor, const std::function<pid_t()>& fork) {
  const auto [reader, writer] = make_pipe();
  const pid_t middle = fork();
  pid_t child = -1;
  if (middle != 0) {
    if (middle > 0) TEMP_FAILURE_RETRY(waitpid(middle, nullptr, 0));
    return read(reader.get(), &child, sizeof child) == sizeof child ? child : -1;
  }
  const pid_t parent = getpid();
  child = fork();
  if (child != 0) _exit(write(writer.get(), &child, sizeof child) == sizeof child ? 0 : 1);
  while (getppid() == parent) usleep(100);
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != supervisor) _exit(1);
  return 0;
}

void close_descriptors(const WorkerEnv& env) {
  for (const int descriptor : {env.job, env.channel, env.heartbeat, env.shared}) close(descriptor);
}

Variables become_worker(const ForkRequest& request) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (const int core : request.cores) CPU_SET(core, &cores);
  if (!request.cores.empty())
    check_system(sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
  Variables variables{{WorkerEnv::kVariable, request.env.text()}};
  for (const std::string& setting : request.environment)
    variables[setting.substr(0, setting.find('='))] = setting.substr(setting.find('=') + 1);
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), /*replace=*/1);
  return variables;
}

}  // namespace

Variables start_fork_server(const std::function<pid_t()>& fork) {
  const char* number = std::getenv(kForkServerVariable);
  if (number == nullptr) return {};
  const Descriptor socket(std::stoi(number));
  unsetenv(kForkServerVariable);
  const auto answer = [&](pid_t id) { send(socket.get(), &id, sizeof id, MSG_NOSIGNAL); };
  const pid_t supervisor = getppid();
  if (fork_for(supervisor, fork) != 0) return {};

  close_descriptors(WorkerEnv::from_environment().value());
  const std::string name = read_word("/proc/self/comm");
  prctl(PR_SET_NAME, "abreast-spare");
  answer(getpid());
  while (const std::optional<ForkRequest> request = receive_fork_request(socket.get())) {
    const pid_t worker = fork_for(supervisor, fork);
    if (worker == 0) {
      prctl(PR_SET_NAME, name.c_str());
      return become_worker(*request);
    }
    close_descriptors(request->env);
    answer(worker);
  }
  _exit(0);
}

}  // namespace abreast::engine
