// LibTorch ships this header but not the gloo/ headers that it includes. The system's stand in for
// them, though they are older than the Gloo inside LibTorch. So: include it nowhere else, call no
// Gloo function, and never link the system's library.
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cstdlib>

#include "base/text.h"
#include "runtime/comm/c10d_communicator.h"
#include "runtime/comm/connect.h"

namespace abreast::engine {

std::unique_ptr<Communicator> connect_gloo(const Rendezvous& rendezvous, const Membership& member) {
  const auto open = [&] {
    const auto options = c10d::ProcessGroupGloo::Options::create(kOutOfReach);
    // Left to itself, Gloo would advertise whatever the host's name resolves to.
    const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
    if (interfaces == nullptr || *interfaces == '\0') {
      options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(member.address)};
    } else {
      for (const std::string& name : split(interfaces, ',')) {
        options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(name));
      }
    }
    return c10::make_intrusive<c10d::ProcessGroupGloo>(rendezvous.c10d_store(), member.rank,
                                                       member.size, options);
  };
  return adapt_c10d(open, {.needs_host_memory = true}, rendezvous.abort());
}

}  // namespace abreast::engine
