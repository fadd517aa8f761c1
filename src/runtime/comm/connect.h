#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <string>
#include <vector>

#include "core/hardware/transport.h"
#include "runtime/comm/communicator.h"
#include "runtime/comm/rendezvous.h"

namespace abreast::engine {

struct Membership {
  int rank = 0;
  int size = 1;
  c10::Device device = c10::kCPU;
  int64_t pipe_bytes = 4 << 20;  // how much shared memory holds between two ranks; a multiple of 64
  std::string address = "127.0.0.1";  // at which the others reach this member
  std::vector<int> hosts;             // of each rank; may be empty if they have the same
};

// Returns when every member has joined. A group of one needs no transport, and opens none.
std::unique_ptr<Communicator> connect(Transport transport, const Rendezvous& rendezvous,
                                      const Membership& member);

// The back ends. Gloo takes any device's tensors, by way of host memory.
std::unique_ptr<Communicator> connect_shared_memory(const Rendezvous& rendezvous,
                                                    const Membership& member);
std::unique_ptr<Communicator> connect_gloo(const Rendezvous& rendezvous, const Membership& member);
std::unique_ptr<Communicator> connect_nccl(const Rendezvous& rendezvous, const Membership& member);
// One transport within each host, and Gloo between them.
std::unique_ptr<Communicator> connect_hierarchical(Transport local_transport,
                                                   const Rendezvous& rendezvous,
                                                   const Membership& member);

}  // namespace abreast::engine
