// The one conformance suite, for every back end.

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "support/errors.h"
#include "support/ranks.h"

namespace abreast::engine::testing {
namespace {

class CommunicatorTest : public OnEachSetting {};

// Around the edges of a slot, and several slots and pipes long.
constexpr std::array<int64_t, 6> kSizes{1, 37, 4'099, 65'536, 65'537, 700'001};

// Small whole numbers, so that sums are exact in any order.
at::Tensor pattern(int rank, int64_t size, at::ScalarType type = at::kFloat) {
  return at::arange(size).mul(rank + 1).add(rank).remainder(251).to(type);
}

at::Tensor sum_of_patterns(int ranks, int64_t size, at::ScalarType type = at::kFloat) {
  at::Tensor sum = at::zeros({size}, type);
  for (int rank = 0; rank < ranks; ++rank) sum.add_(pattern(rank, size, type));
  return sum;
}

TEST_P(CommunicatorTest, AllReduceSums) {
  in_groups([](Communicator& group, c10::Device device) {
    for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
      for (const int64_t size : kSizes) {
        const at::Tensor tensor = pattern(group.rank(), size, type).to(device);
        group.all_reduce(tensor).wait();
        EXPECT_TRUE(tensor.cpu().equal(sum_of_patterns(group.size(), size, type))) << size;
      }
    }
  });
}

TEST_P(CommunicatorTest, EveryRankGetsTheSameBits) {
  in_groups([](Communicator& group, c10::Device device) {
    for (const int64_t size : kSizes) {
      const at::Tensor tensor = pattern(group.rank(), size).sin().to(device);
      group.all_reduce(tensor).wait();
      const at::Tensor all = tensor.new_empty({group.size(), size});
      group.all_gather(tensor, all).wait();
      EXPECT_TRUE(all.cpu().eq(tensor.cpu()).all().item<bool>()) << size;
    }
  });
}

TEST_P(CommunicatorTest, AllGatherKeepsRankOrder) {
  in_groups([](Communicator& group, c10::Device device) {
    for (const int64_t size : kSizes) {
      const at::Tensor mine = pattern(group.rank(), size, at::kLong).to(device);
      const at::Tensor all = mine.new_empty({group.size(), size});
      group.all_gather(mine, all).wait();
      for (int rank = 0; rank < group.size(); ++rank) {
        EXPECT_TRUE(all[rank].cpu().equal(pattern(rank, size, at::kLong))) << size;
      }
    }
  });
}

TEST_P(CommunicatorTest, ReduceScatterAndAGatherInPlaceMakeAnAllReduce) {
  in_groups([](Communicator& group, c10::Device device) {
    for (const int64_t part : kSizes) {
      const at::Tensor tensor = pattern(group.rank(), part * group.size()).to(device);
      group.reduce_scatter(tensor).wait();
      group.all_gather(tensor.chunk(group.size())[group.rank()], tensor).wait();
      EXPECT_TRUE(tensor.cpu().equal(sum_of_patterns(group.size(), tensor.numel()))) << part;
    }
  });
}

TEST_P(CommunicatorTest, BroadcastsFromAnyRoot) {
  in_groups([](Communicator& group, c10::Device device) {
    for (int root = 0; root < group.size(); ++root) {
      for (const int64_t size : kSizes) {
        const at::Tensor tensor = pattern(group.rank(), size).to(device);
        group.broadcast(tensor, root).wait();
        EXPECT_TRUE(tensor.cpu().equal(pattern(root, size))) << size;
      }
    }
  });
}

TEST_P(CommunicatorTest, EveryoneCanSwapWithEveryoneAtOnceAndInOrder) {
  in_groups([](Communicator& group, c10::Device device) {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (int peer = 0; peer < group.size(); ++peer) {
      if (peer == group.rank()) continue;
      for (const int64_t size : kSizes) {
        sends.push_back({peer, pattern(10 * group.rank() + peer, size).to(device)});
        receives.push_back({peer, at::zeros({size}).to(device)});
      }
    }
    group.exchange(sends, receives).wait();
    for (const auto& [peer, tensor] : receives) {
      EXPECT_TRUE(tensor.cpu().equal(pattern(10 * peer + group.rank(), tensor.numel())));
    }
  });
}

TEST_P(CommunicatorTest, OnlyThePeersTakePartInAnExchange) {
  in_groups([](Communicator& group, c10::Device device) {
    const at::Tensor tensor = pattern(group.rank(), kSizes.back()).to(device);
    if (group.rank() > 0) group.exchange({}, {{group.rank() - 1, tensor}}).wait();
    if (group.rank() + 1 < group.size()) group.exchange({{group.rank() + 1, tensor}}, {}).wait();
    EXPECT_TRUE(tensor.cpu().equal(pattern(0, kSizes.back())));
  });
}

TEST_P(CommunicatorTest, ManyCanBeInFlightAndEndInAnyOrder) {
  in_groups([](Communicator& group, c10::Device device) {
    std::vector<at::Tensor> tensors;
    std::vector<Work> pending;
    for (int64_t size = 0; size < 200; ++size) {
      tensors.push_back(pattern(group.rank(), size).to(device));
      pending.push_back(group.all_reduce(tensors.back()));
    }
    for (int64_t size = 200; size-- > 0;) {
      pending[size].wait();
      EXPECT_TRUE(tensors[size].cpu().equal(sum_of_patterns(group.size(), size))) << size;
    }
  });
}

TEST_P(CommunicatorTest, RefusesMisuseBeforeItSendsAnything) {
  in_groups([](Communicator& group, c10::Device device) {
    const at::Tensor square = at::zeros({2, 2}).to(device);
    const auto misuse = [](const char* text) { return fails_with(Failure::internal, text); };
    EXPECT_THAT([&] { group.all_reduce(square.t()).wait(); }, misuse("contiguous"));
    EXPECT_THAT([&] { group.all_reduce(square.to(at::kInt)).wait(); }, misuse("float32"));
    EXPECT_THAT([&] { group.all_gather(square, square[0]).wait(); }, misuse("room"));
    EXPECT_THAT([&] { group.broadcast(square, group.size()).wait(); }, misuse("root"));
    EXPECT_THAT([&] { group.exchange({{group.rank(), square}}, {}).wait(); }, misuse("peers"));
  });
}

INSTANTIATE_TEST_SUITE_P(Host, CommunicatorTest, settings_without_a_card(),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, CommunicatorTest, settings_with_cards(),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace abreast::engine::testing
