#include "runtime/comm/c10d_communicator.h"

#include <ATen/ops/empty.h>

#include "base/text.h"
#include "runtime/device/gpu_errors.h"

namespace abreast::engine {
namespace {

template <typename Call>
auto naming_link_errors(std::string_view operation, const Call& call) {
  try {
    return call();
  } catch (const std::exception& error) {
    if (gpu_memory_problem(error.what())) throw;  // which is no fault of the link's
    throw LinkError(fmt::format("{} failed: {}", operation, split(error.what(), '\n').front()));
  }
}

// Holds one operation's handles, and the host copies that must go back to a device afterwards.
class InFlight {
 public:
  explicit InFlight(bool needs_host_memory) : needs_host_memory_(needs_host_memory) {}

  std::vector<at::Tensor> input(const at::Tensor& tensor) const {
    return {needs_host_memory_ ? tensor.cpu() : tensor};
  }

  std::vector<at::Tensor> output(const at::Tensor& tensor, bool is_input_too) {
    if (!needs_host_memory_ || tensor.is_cpu()) return {tensor};
    const at::Tensor host =
        at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(true));
    if (is_input_too) host.copy_(tensor);
    copies_.emplace_back(tensor, host);
    return {host};
  }

  void add(c10::intrusive_ptr<c10d::Work> work) {
    if (work) works_.push_back(std::move(work));
  }

  void land() const {
    for (const auto& work : works_) work->wait();
    for (const auto& [tensor, host] : copies_) tensor.copy_(host, /*non_blocking=*/true);
  }

 private:
  bool needs_host_memory_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

class C10dCommunicator final : public Communicator {
 public:
  C10dCommunicator(c10::intrusive_ptr<c10d::Backend> backend, C10dTraits traits)
      : Communicator(backend->getRank(), backend->getSize()),
        backend_(std::move(backend)),
        traits_(traits) {}
  ~C10dCommunicator() override { backend_->shutdown(); }

 private:
  template <typename Start>
  Work launch(std::string_view operation, Start start) {
    InFlight flight(traits_.needs_host_memory);
    naming_link_errors(operation, [&] { start(flight); });
    return Work([=] { naming_link_errors(operation, [&] { flight.land(); }); });
  }

  Work start_all_reduce(const at::Tensor& tensor) override {
    return launch("all_reduce", [&](InFlight& flight) {
      auto tensors = flight.output(tensor, true);
      flight.add(backend_->allreduce(tensors));
    });
  }

  Work start_reduce_scatter(const at::Tensor& tensor) override {
    if (!traits_.works_in_place) return start_all_reduce(tensor);
    return launch("reduce_scatter", [&](InFlight& flight) {
      at::Tensor whole = tensor;
      flight.add(backend_->_reduce_scatter_base(tensor.chunk(size())[rank()], whole));
    });
  }

  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    constexpr size_t kLargeBytes = 1 << 16;
    return launch("all_gather", [&](InFlight& flight) {
      if (traits_.works_in_place || all.nbytes() < kLargeBytes) {
        flight.add(backend_->_allgather_base(flight.output(all, false)[0], flight.input(mine)[0]));
        return;
      }
      const std::vector<at::Tensor> parts = all.chunk(size());
      parts[rank()].copy_(mine);
      for (int root = 0; root < size(); ++root) add_broadcast(flight, parts[root], root);
    });
  }

  Work start_broadcast(const at::Tensor& tensor, int root) override {
    return launch("broadcast", [&](InFlight& flight) { add_broadcast(flight, tensor, root); });
  }

  void add_broadcast(InFlight& flight, const at::Tensor& tensor, int root) {
    auto tensors = rank() == root ? flight.input(tensor) : flight.output(tensor, false);
    flight.add(backend_->broadcast(tensors, {.rootRank = root}));
  }

  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override {
    return launch("exchange", [&](InFlight& flight) {
      if (traits_.needs_batching) backend_->startCoalescing();
      for (const auto& [peer, tensor] : receives) {
        auto tensors = flight.output(tensor, false);
        flight.add(backend_->recv(tensors, peer, /*tag=*/0));
      }
      for (const auto& [peer, tensor] : sends) {
        auto tensors = flight.input(tensor);
        flight.add(backend_->send(tensors, peer, /*tag=*/0));
      }
      if (traits_.needs_batching) flight.add(backend_->endCoalescing());
    });
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  C10dTraits traits_;
};

}  // namespace

std::unique_ptr<Communicator> adapt_c10d(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& open, C10dTraits traits) {
  return std::make_unique<C10dCommunicator>(naming_link_errors("connecting", open), traits);
}

}  // namespace abreast::engine
