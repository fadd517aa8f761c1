#include "core/job/fork_request.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "core/job/serialization.h"

namespace abreast::engine {

ABREAST_SERIALIZE(WorkerEnv, id, job, channel, heartbeat, shared)
ABREAST_SERIALIZE(ForkRequest, env, environment, cores)

namespace {

using Descriptors = std::array<int, 4>;

// One message of a socket that keeps its messages apart, with room for a worker's descriptors.
class Packet {
 public:
  explicit Packet(std::string& bytes) : content_{bytes.data(), bytes.size()} {}
  Packet(const Packet&) = delete;
  Packet& operator=(const Packet&) = delete;

  msghdr* header() { return &header_; }
  cmsghdr* rights() { return CMSG_FIRSTHDR(&header_); }

 private:
  iovec content_;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control_{};
  msghdr header_{.msg_iov = &content_,
                 .msg_iovlen = 1,
                 .msg_control = control_.data(),
                 .msg_controllen = control_.size()};
};

}  // namespace

bool send_fork_request(int socket, const ForkRequest& request) {
  const WorkerEnv& env = request.env;
  const Descriptors descriptors{env.job, env.channel, env.heartbeat, env.shared};
  std::string bytes = encoded(request);
  Packet packet(bytes);
  cmsghdr* rights = packet.rights();
  rights->cmsg_len = CMSG_LEN(sizeof descriptors);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), descriptors.data(), sizeof descriptors);
  return sendmsg(socket, packet.header(), MSG_NOSIGNAL | MSG_DONTWAIT) == std::ssize(bytes);
}

std::optional<ForkRequest> receive_fork_request(int socket) {
  std::string bytes(1 << 16, '\0');
  Packet packet(bytes);
  if (TEMP_FAILURE_RETRY(recvmsg(socket, packet.header(), 0)) <= 0 || packet.rights() == nullptr)
    return std::nullopt;
  Descriptors received{};
  std::memcpy(received.data(), CMSG_DATA(packet.rights()), sizeof received);
  auto request = decoded<ForkRequest>(bytes);
  request.env = {request.env.id, received[0], received[1], received[2], received[3]};
  return request;
}

}  // namespace abreast::engine
