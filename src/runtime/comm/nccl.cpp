#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <cstdlib>

#include "base/socket.h"
#include "core/hardware/nccl_settings.h"
#include "runtime/comm/c10d_communicator.h"
#include "runtime/comm/connect.h"

namespace abreast::engine {

std::unique_ptr<Communicator> connect_nccl(const Rendezvous& rendezvous, const Membership& member) {
  const Variables settings = nccl_settings(environment_variables());
  const auto by_default = [&](const char* name, const std::string& value) {
    if (!settings.contains(name)) setenv(name, value.c_str(), /*replace=*/0);
  };
  // NCCL would pick an interface by its name. One that was chosen for it may be of either family.
  if (!settings.contains("NCCL_SOCKET_IFNAME")) {
    const bool is_version_6 = member.address.find(':') != std::string::npos;
    by_default("NCCL_SOCKET_IFNAME", "=" + interface_of(member.address));
    by_default("NCCL_SOCKET_FAMILY", is_version_6 ? "AF_INET6" : "AF_INET");
  }
  // Groups have a stream each, so without this a GPU need not keep to the schedule's one order.
  by_default("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  // c10d's monitor would kill a process that it takes for stuck, and poll the store for others.
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", /*replace=*/0);
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*replace=*/0);
  // Its watchdog would kill this one when a peer dies, and the state that it holds with it.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", /*replace=*/1);

  const auto open = [&] {
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kOutOfReach;
    auto group = c10::make_intrusive<c10d::ProcessGroupNCCL>(rendezvous.c10d_store(), member.rank,
                                                             member.size, options);
    // The group connects now. Inside the first collective, two groups could connect in different
    // orders.
    group->setBoundDeviceId(member.device);
    group->eagerConnectSingleDevice(member.device);
    return group;
  };
  return adapt_c10d(open, {.needs_batching = true, .works_in_place = true, .runs_on_device = true},
                    rendezvous.abort());
}

}  // namespace abreast::engine
