// Collectives between CPU workers on one host. The calling core does all their work, so each is
// complete when it returns. Sums are taken in rank order, and so repeat bit for bit.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "base/shape.h"
#include "runtime/comm/claims.h"
#include "runtime/comm/connect.h"
#include "runtime/comm/p2p_thread.h"
#include "runtime/comm/shared_region.h"

namespace abreast::engine {
namespace {

class SharedMemoryCommunicator final : public Communicator {
 public:
  SharedMemoryCommunicator(int file, const Membership& member, const std::stop_token& abort)
      : Communicator(member.rank, member.size),
        region_(file, member.rank, {member.size, member.pipe_bytes}, abort),
        p2p_(region_, member.rank) {
    region_.barrier();
  }

  int64_t buffer_bytes() const override {
    return 2 * SharedRegion::kSlotBytes + p2p_.touched_bytes();
  }
  Claims* claims() override { return &claims_; }

 private:
  // Below this, one more barrier costs more than every rank adding up everything.
  static constexpr size_t kSplitBytes = 16 << 10;

  // The operation that a rank has come to the barrier for. A broadcast's root is added to the last.
  static constexpr int kSumFloats = 0;
  static constexpr int kSumDoubles = 1;
  static constexpr int kSumHalves = 2;
  static constexpr int kScatter = 3;
  static constexpr int kGather = 4;
  static constexpr int kBroadcast = 5;

  // Ranks that disagree would otherwise pass the barrier, and go on with each other's wrong bytes.
  void meet(int operation, size_t bytes) {
    if (region_.meet(bytes << 16 | operation)) return;
    throw LinkError("the workers called different collectives");
  }

  // Offers `bytes` to the group a slot at a time, and calls use(offset, piece) once all have.
  template <typename Use>
  void in_rounds(int operation, std::span<char> bytes, bool offer, Use use) {
    for (size_t offset = 0; offset < bytes.size(); offset += SharedRegion::kSlotBytes) {
      const auto piece =
          bytes.subspan(offset, std::min<size_t>(SharedRegion::kSlotBytes, bytes.size() - offset));
      if (offer) std::ranges::copy(piece, region_.slot(rank()));
      meet(operation, bytes.size());
      use(offset, piece);
      region_.next_round();
    }
  }

  template <typename T>
  void sum(std::span<char> piece) {
    T* values = reinterpret_cast<T*>(piece.data());
    const auto count = static_cast<int64_t>(piece.size() / sizeof(T));
    const auto slot = [&](int rank) { return reinterpret_cast<T*>(region_.slot(rank)); };
    const bool split = size() > 2 && piece.size() > kSplitBytes;
    const Range mine = split ? even_part(count, size(), rank()) : Range{.begin = 0, .end = count};
    for (int peer = 1; peer < size(); ++peer) {
      const T* so_far = peer == 1 ? slot(0) : values;
      std::transform(so_far + mine.begin, so_far + mine.end, slot(peer) + mine.begin,
                     values + mine.begin, std::plus());
    }
    if (!split) return;
    std::copy_n(values + mine.begin, mine.size(), slot(rank()) + mine.begin);
    region_.barrier();
    for (int peer = 0; peer < size(); ++peer) {
      const Range part = even_part(count, size(), peer);
      std::copy_n(slot(peer) + part.begin, part.size(), values + part.begin);
    }
  }

  Work start_all_reduce(const at::Tensor& tensor) override {
    const auto in_type = [&]<typename T>(auto call, T) {
      in_rounds(call, bytes_of(tensor), true,
                [&](size_t, std::span<char> piece) { sum<T>(piece); });
    };
    if (tensor.scalar_type() == at::kFloat) in_type(kSumFloats, 0.0F);
    if (tensor.scalar_type() == at::kDouble) in_type(kSumDoubles, 0.0);
    if (tensor.scalar_type() == at::kBFloat16) in_type(kSumHalves, at::BFloat16(0));
    return {};
  }

  // In each round a rank offers a piece of everyone else's part, and adds up the pieces of its own.
  Work start_reduce_scatter(const at::Tensor& tensor) override {
    auto* values = reinterpret_cast<float*>(bytes_of(tensor).data());
    const int64_t part = tensor.numel() / size();
    const int64_t room = SharedRegion::kSlotBytes / int64_t{sizeof(float)} / size();
    const auto piece = [&](int from, int to) {
      return reinterpret_cast<float*>(region_.slot(from)) + to * room;
    };
    for (int64_t done = 0; done < part; done += room, region_.next_round()) {
      const int64_t count = std::min(room, part - done);
      for (int peer = 0; peer < size(); ++peer) {
        if (peer != rank()) std::copy_n(values + peer * part + done, count, piece(rank(), peer));
      }
      meet(kScatter, tensor.nbytes());
      float* mine = values + rank() * part + done;
      for (int peer = 0; peer < size(); ++peer) {
        if (peer != rank())
          std::transform(mine, mine + count, piece(peer, rank()), mine, std::plus());
      }
    }
    return {};
  }

  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    in_rounds(kGather, bytes_of(mine), true, [&](size_t offset, std::span<char> piece) {
      for (int peer = 0; peer < size(); ++peer) {
        char* place = &bytes_of(all)[peer * mine.nbytes() + offset];
        if (place != piece.data()) std::memcpy(place, region_.slot(peer), piece.size());
      }
    });
    return {};
  }

  Work start_broadcast(const at::Tensor& tensor, int root) override {
    in_rounds(kBroadcast + root, bytes_of(tensor), rank() == root,
              [&](size_t, std::span<char> piece) {
                if (rank() != root) std::memcpy(piece.data(), region_.slot(root), piece.size());
              });
    return {};
  }

  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override {
    return p2p_.exchange(sends, receives);
  }

  SharedRegion region_;
  P2PThread p2p_;
  Claims claims_{[this](int border) { return region_.claims(border); }};
};

}  // namespace

// The region is an anonymous file, which the others open through rank 0's entry in /proc. It has
// no name to collide or be left behind, and does not count against /dev/shm.
std::unique_ptr<Communicator> connect_shared_memory(const Rendezvous& rendezvous,
                                                    const Membership& member) {
  Descriptor file;
  if (member.rank == 0) {
    file = anonymous_file("abreast-collectives");
    check_system(
        ftruncate(file.get(), SharedRegion::Dimensions{member.size, member.pipe_bytes}.bytes()),
        "ftruncate");
    rendezvous.publish("region", shared_path(file.get()));
  } else {
    file = Descriptor(open(rendezvous.await("region").c_str(), O_RDWR | O_CLOEXEC));
    if (!file.is_open()) throw LinkError("cannot open the shared memory: " + errno_text());
  }
  return std::make_unique<SharedMemoryCommunicator>(file.get(), member, rendezvous.abort());
}

}  // namespace abreast::engine
