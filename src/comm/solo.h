#pragma once

#include "comm/communicator.h"

namespace abreast {

// A group of one, which needs no transport.
class SoloCommunicator final : public Communicator {
 public:
  SoloCommunicator() : Communicator(0, 1) {}

 private:
  Pending start_all_reduce(const at::Tensor& /*tensor*/) override { return {}; }
  Pending start_all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    all.view(-1).copy_(mine.view(-1));
    return {};
  }
  Pending start_broadcast(const at::Tensor& /*tensor*/, int /*root*/) override { return {}; }
  Pending start_exchange(const std::vector<Transfer>& /*sends*/,
                         const std::vector<Transfer>& /*receives*/) override {
    return {};
  }
};

}  // namespace abreast
