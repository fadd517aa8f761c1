#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <functional>
#include <memory>
#include <stop_token>

#include "runtime/comm/communicator.h"

namespace abreast::engine {

struct C10dTraits {
  bool needs_host_memory = false;  // other devices' tensors are copied out and back
  bool needs_batching = false;     // sends and receives that depend on each other must be grouped
  bool works_in_place = false;     // if not, its gathers and scatters copy the whole tensor
  bool runs_on_device = false;     // if not, the host waits for each operation
};

// Puts one of c10d's back ends behind our interface. `open` makes it, and may wait for the peers.
std::unique_ptr<Communicator> adapt_c10d(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& open, C10dTraits traits,
    std::stop_token abort);

}  // namespace abreast::engine
