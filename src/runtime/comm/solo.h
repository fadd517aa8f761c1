#pragma once

#include "runtime/comm/communicator.h"

namespace abreast::engine {

// A group of one, which needs no transport.
class SoloCommunicator final : public Communicator {
 public:
  SoloCommunicator() : Communicator(0, 1) {}

 private:
  Work start_all_reduce(const at::Tensor& /*tensor*/) override { return {}; }
  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    all.view(-1).copy_(mine.view(-1));
    return {};
  }
  Work start_broadcast(const at::Tensor& /*tensor*/, int /*root*/) override { return {}; }
  Work start_exchange(const std::vector<Transfer>& /*sends*/,
                      const std::vector<Transfer>& /*receives*/) override {
    throw internal_error("a group of one has no peers");
  }
};

}  // namespace abreast::engine
