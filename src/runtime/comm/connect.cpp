#include "runtime/comm/connect.h"

#include <set>

#include "runtime/comm/solo.h"

namespace abreast::engine {
std::unique_ptr<Communicator> connect(Transport transport, const Rendezvous& rendezvous,
                                      const Membership& member) {
  if (member.size == 1) return std::make_unique<SoloCommunicator>();
  // NCCL knows the hosts, and is hierarchical by itself.
  if (transport == Transport::nccl) return connect_nccl(rendezvous, member);
  const auto hosts = std::ssize(std::set(member.hosts.begin(), member.hosts.end()));
  if (hosts > 1 && hosts < member.size) return connect_hierarchical(transport, rendezvous, member);
  return transport == Transport::gloo || hosts > 1 ? connect_gloo(rendezvous, member)
                                                   : connect_shared_memory(rendezvous, member);
}

}  // namespace abreast::engine
