#include "agent/supervisor/fork_server.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "base/error.h"

namespace abreast::engine {

ForkServer::Adopting::Adopting() {
  prctl(PR_GET_CHILD_SUBREAPER, &previous_);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

ForkServer::Adopting::~Adopting() {
  prctl(PR_SET_CHILD_SUBREAPER, previous_);
}

ForkServer::ForkServer() {
  std::array<int, 2> ends{};
  check_system(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  socket_ = Descriptor(ends[0]);
  servers_end_ = Descriptor(ends[1]);
}

// It waits a little, so that a program that goes on after its job is left with no zombie.
ForkServer::~ForkServer() {
  update();
  if (process_) process_->kill();
  for (int tries = 0; process_ && !process_->poll() && tries < 1000; ++tries) usleep(1000);
}

std::unique_ptr<Process> ForkServer::start_with(ProcessSpec spec) {
  const Descriptor theirs = std::move(servers_end_);
  spec.environment.push_back(fmt::format("{}={}", kForkServerVariable, theirs.get()));
  spec.descriptors.push_back(theirs.get());
  adopting_.emplace();
  return std::make_unique<Process>(spec);
}

std::optional<pid_t> ForkServer::receive(int milliseconds) const {
  pollfd readable{.fd = socket_.get(), .events = POLLIN};
  if (TEMP_FAILURE_RETRY(poll(&readable, 1, milliseconds)) <= 0) return std::nullopt;
  pid_t id = -1;
  return recv(socket_.get(), &id, sizeof id, MSG_DONTWAIT) == sizeof id ? id : -1;
}

void ForkServer::update() {
  const std::optional<pid_t> id = adopting_ ? receive(0) : std::nullopt;
  if (!id) return;
  adopting_.reset();
  if (*id > 0) process_.emplace(*id);
}

bool ForkServer::is_ready() {
  update();
  return process_ && !process_->poll() && !process_->activity().is_stopped;
}

std::unique_ptr<Process> ForkServer::fork(const ForkRequest& request) {
  if (!is_ready()) return nullptr;
  const Adopting adopting;
  const pid_t id = send_fork_request(socket_.get(), request) ? receive(3000).value_or(-1) : -1;
  if (id > 0) return std::make_unique<Process>(id);
  process_->kill();
  return nullptr;
}

}  // namespace abreast::engine
