// Sums within each host first, so that one copy of the gradients crosses the network from a host,
// however many workers it has.

#include <algorithm>

#include "runtime/comm/connect.h"

namespace abreast::engine {
namespace {

class HierarchicalCommunicator final : public Communicator {
 public:
  HierarchicalCommunicator(Transport local_transport, const Rendezvous& rendezvous,
                           const Membership& member)
      : Communicator(member.rank, member.size),
        everyone_(connect_gloo(rendezvous.within("everyone"), member)) {
    std::vector<int> firsts;  // of each host
    for (int rank = 0; rank < size(); ++rank) {
      const int host = member.hosts[rank];
      if (host == member.hosts[member.rank]) neighbours_.push_back(rank);
      if (std::ranges::find(member.hosts, host) - member.hosts.begin() == rank) {
        firsts.push_back(rank);
      }
    }
    const auto among = [&](const std::vector<int>& ranks) {
      Membership part = member;
      part.rank = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
      part.size = static_cast<int>(ranks.size());
      part.hosts.clear();
      return part;
    };
    local_ = connect(local_transport, rendezvous.within(fmt::format("with {}", neighbours_[0])),
                     among(neighbours_));
    if (local_->rank() == 0) across_ = connect_gloo(rendezvous.within("across"), among(firsts));
  }

  void confirm() override { local_->confirm(); }
  int64_t buffer_bytes() const override { return local_->buffer_bytes(); }

 private:
  // The last part runs in wait(), so members must also wait in the same order.
  Work start_all_reduce(const at::Tensor& tensor) override {
    local_->all_reduce(tensor).wait();
    Work across = across_ ? across_->all_reduce(tensor) : Work();
    return Work([this, tensor, across = std::move(across)]() mutable {
      across.wait();
      local_->broadcast(tensor, 0).wait();
    });
  }

  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    return everyone_->all_gather(mine, all);
  }

  Work start_broadcast(const at::Tensor& tensor, int root) override {
    return everyone_->broadcast(tensor, root);
  }

  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override {
    const auto [near_sends, far_sends] = divide(sends);
    const auto [near_receives, far_receives] = divide(receives);
    Work far = everyone_->exchange(far_sends, far_receives);
    Work near = local_->exchange(near_sends, near_receives);
    return Work([near = std::move(near), far = std::move(far)]() mutable {
      near.wait();
      far.wait();
    });
  }

  // Divides the transfers into those within this host, by their ranks there, and the rest.
  std::pair<std::vector<Transfer>, std::vector<Transfer>> divide(
      const std::vector<Transfer>& transfers) const {
    std::vector<Transfer> near;
    std::vector<Transfer> far;
    for (const auto& [peer, tensor] : transfers) {
      const auto found = std::ranges::find(neighbours_, peer);
      found == neighbours_.end()
          ? far.push_back({peer, tensor})
          : near.push_back({static_cast<int>(found - neighbours_.begin()), tensor});
    }
    return {near, far};
  }

  std::unique_ptr<Communicator> everyone_;
  std::vector<int> neighbours_;
  std::unique_ptr<Communicator> local_;
  std::unique_ptr<Communicator> across_;  // only in a host's first worker
};

}  // namespace

std::unique_ptr<Communicator> connect_hierarchical(Transport local_transport,
                                                   const Rendezvous& rendezvous,
                                                   const Membership& member) {
  return std::make_unique<HierarchicalCommunicator>(local_transport, rendezvous, member);
}

}  // namespace abreast::engine
