#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <cstdlib>

#include "cluster/network.h"
#include "comm/c10d_communicator.h"
#include "comm/connect.h"

namespace abreast {

std::unique_ptr<Communicator> connect_nccl(const Rendezvous& rendezvous, const Membership& member) {
  // Defaults only; the user's own settings stand. NCCL would pick an interface by its name.
  setenv("NCCL_SOCKET_IFNAME", ("=" + interface_of(member.address)).c_str(), /*replace=*/0);
  const bool is_version_6 = member.address.find(':') != std::string::npos;
  setenv("NCCL_SOCKET_FAMILY", is_version_6 ? "AF_INET6" : "AF_INET", /*replace=*/0);
  // Groups have a stream each, so without this a GPU need not keep to the schedule's one order.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  // c10d's monitor would kill a process that it takes for stuck, and poll the store for others.
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", /*replace=*/0);
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*replace=*/0);

  const auto open = [&] {
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kOutOfReach;
    auto group = c10::make_intrusive<c10d::ProcessGroupNCCL>(rendezvous.store(), member.rank,
                                                             member.size, options);
    // Now, not inside the first collective, where two groups could start in different orders.
    group->setBoundDeviceId(member.device);
    group->eagerConnectSingleDevice(member.device);
    return group;
  };
  return adapt_c10d(open, {.needs_batching = true, .works_in_place = true});
}

}  // namespace abreast
