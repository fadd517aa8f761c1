#include "runtime/comm/c10d_communicator.h"

#include <ATen/ops/empty.h>

#include <condition_variable>

#include "base/text.h"
#include "runtime/device/gpu_errors.h"

namespace abreast::engine {
namespace {

template <typename Call>
auto naming_link_errors(std::string_view operation, const Call& call) {
  try {
    return call();
  } catch (const Aborted&) {
    throw;
  } catch (const std::exception& error) {
    if (gpu_memory_problem(error.what())) throw;  // which is no fault of the link's
    throw LinkError(fmt::format("{} failed: {}", operation, split(error.what(), '\n').front()));
  }
}

// Gloo can abort a send or a receive. A collective runs on, and only the wait for it can end.
void wait_on_host(c10d::Work& work, const std::stop_token& abort) {
  if (c10d::isP2POp(work.retrieveOpType())) {
    const std::stop_callback on_abort(abort, [&] { work.abort(); });
    if (!work.wait()) throw Aborted();
    return;
  }
  struct Completion {
    std::mutex mutex;
    std::condition_variable_any changed;
    bool is_done = false;
  };
  const auto completion = std::make_shared<Completion>();
  work.getFuture()->addCallback([completion](c10::ivalue::Future&) {
    const std::scoped_lock lock(completion->mutex);
    completion->is_done = true;
    completion->changed.notify_all();
  });
  std::unique_lock lock(completion->mutex);
  if (!completion->changed.wait(lock, abort, [&] { return completion->is_done; })) throw Aborted();
  lock.unlock();
  work.wait();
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

  void land(const std::function<void(c10d::Work&)>& wait) const {
    for (const auto& work : works_) wait(*work);
    for (const auto& [tensor, host] : copies_) tensor.copy_(host, /*non_blocking=*/true);
  }

 private:
  bool needs_host_memory_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

class C10dCommunicator final : public Communicator {
 public:
  C10dCommunicator(c10::intrusive_ptr<c10d::Backend> backend, C10dTraits traits,
                   std::stop_token abort)
      : Communicator(backend->getRank(), backend->getSize()),
        backend_(std::move(backend)),
        traits_(traits),
        abort_(std::move(abort)),
        free_device_(abort_, [this] {
          if (traits_.runs_on_device) backend_->abort();
        }) {}
  ~C10dCommunicator() override {
    if (!abort_.stop_requested()) backend_->shutdown();
  }

  void confirm() override {
    if (traits_.runs_on_device && abort_.stop_requested()) throw Aborted();
  }

 private:
  template <typename Start>
  Work launch(std::string_view operation, Start start) {
    confirm();
    InFlight flight(traits_.needs_host_memory);
    naming_link_errors(operation, [&] { start(flight); });
    return Work([=, this] {
      confirm();
      naming_link_errors(operation, [&] { flight.land([&](c10d::Work& work) { wait(work); }); });
    });
  }

  void wait(c10d::Work& work) const {
    if (traits_.runs_on_device) {
      work.wait();
    } else {
      wait_on_host(work, abort_);
    }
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
  std::stop_token abort_;
  std::stop_callback<std::function<void()>> free_device_;
};

}  // namespace

std::unique_ptr<Communicator> adapt_c10d(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& open, C10dTraits traits,
    std::stop_token abort) {
  return std::make_unique<C10dCommunicator>(naming_link_errors("connecting", open), traits,
                                            std::move(abort));
}

}  // namespace abreast::engine
