#include "runtime/worker/watched_communicator.h"

#include "base/random.h"

namespace abreast::engine {
namespace {

using Kind = CommCall::Kind;

// Returns what `work` does. After an error, the heartbeat still says where that arose.
template <typename Work>
auto in_call(const Watch& watch, const CommCall& call, Work& work) try {
  const PhaseInfo before = watch.heartbeat.phase_info();
  watch.heartbeat.enter({.step = before.step, .phase = Phase::communication, .call = call});
  auto result = work();
  watch.heartbeat.enter(before);
  return result;
} catch (const LinkError&) {
  watch.on_interruption();
  throw;
} catch (const Aborted&) {
  watch.on_interruption();
  throw;
}

class WatchedCommunicator final : public Communicator {
 public:
  WatchedCommunicator(std::unique_ptr<Communicator> group, uint64_t id, Group members, Watch watch)
      : Communicator(group->rank(), group->size()),
        group_(std::move(group)),
        id_(id),
        members_(std::move(members)),
        watch_(std::move(watch)) {}

  void confirm() override try { group_->confirm(); } catch (const Aborted&) {
    watch_.on_interruption();
    throw;
  }

  bool mixes_devices() const override { return watch_.mixes_devices; }
  bool is_idle() const override { return !last_transfer_ || last_transfer_->query(); }
  int64_t buffer_bytes() const override { return group_->buffer_bytes(); }
  Claims* claims() override { return group_->claims(); }

 private:
  template <typename Work>
  auto waiting(const CommCall& call, const Work& work) {
    const auto timed = [&] { return watch_.clock.during(Activity::wait, work); };
    return in_call(watch_, call, timed);
  }

  template <typename Start>
  Work watch(Kind kind, const at::Tensor& tensor, int peer, const Start& start) {
    CommCall call{.kind = kind,
                  .peer = peer < 0 ? -1 : members_[peer],
                  .group = id_,
                  .bytes = static_cast<int64_t>(tensor.nbytes())};
    if (call.is_collective()) {
      call.number = ++collectives_;
      watch_.heartbeat.begin_collective(call);
    }
    Work pending = waiting(call, start);
    if (pending.is_complete()) return {};
    // A GPU's host would run on, and a link that hangs would stop it later, at no call in
    // particular. While setting up, as in the link test, it can afford to wait here.
    const bool blocks =
        !tensor.is_cpu() && watch_.heartbeat.phase_info().phase == Phase::setting_up;
    return Work([=, this, device = tensor.device(), pending = std::move(pending)]() mutable {
      waiting(call, [&] {
        pending.wait();
        if (!device.is_cpu()) last_transfer_ = record_event(device);
        if (blocks) last_transfer_->synchronize();
        if (blocks) group_->confirm();
        return true;
      });
    });
  }

  Work start_all_reduce(const at::Tensor& tensor) override {
    return watch(Kind::all_reduce, tensor, -1, [&] { return group_->all_reduce(tensor); });
  }

  Work start_reduce_scatter(const at::Tensor& tensor) override {
    return watch(Kind::reduce_scatter, tensor, -1, [&] { return group_->reduce_scatter(tensor); });
  }

  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    return watch(Kind::all_gather, mine, -1, [&] { return group_->all_gather(mine, all); });
  }

  Work start_broadcast(const at::Tensor& tensor, int root) override {
    return watch(Kind::broadcast, tensor, root, [&] { return group_->broadcast(tensor, root); });
  }

  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override {
    const Transfer& first = receives.empty() ? sends.front() : receives.front();
    return watch(Kind::exchange, first.tensor, first.peer,
                 [&] { return group_->exchange(sends, receives); });
  }

  std::unique_ptr<Communicator> group_;
  uint64_t id_;
  Group members_;
  Watch watch_;
  int64_t collectives_ = 0;
  std::optional<c10::Event> last_transfer_;
};

}  // namespace

std::unique_ptr<Communicator> watched(const std::function<std::unique_ptr<Communicator>()>& open,
                                      const std::string& name, const Group& members,
                                      const Watch& watch) {
  if (members.size() == 1) return open();
  const CommCall call{.kind = Kind::connect, .group = RandomKey(0).with(name).bits(0)};
  watch.heartbeat.begin_collective(call);
  return std::make_unique<WatchedCommunicator>(in_call(watch, call, open), call.group, members,
                                               watch);
}

}  // namespace abreast::engine
