#pragma once

// Workers as threads, on any kind of device.

#include <gtest/gtest.h>

#include <functional>
#include <future>
#include <latch>
#include <numeric>
#include <vector>

#include "runtime/comm/connect.h"
#include "runtime/device/cuda.h"
#include "runtime/executor/executor.h"

namespace abreast::engine::testing {

enum class Hardware { cpu, gpu };

struct Setting {
  std::string name;
  Hardware hardware;
  Transport transport;
  int workers_on_a_host = 0;  // 0 for all

  friend std::ostream& operator<<(std::ostream& out, const Setting& s) { return out << s.name; }
};

inline auto settings_without_a_card() {
  return ::testing::Values(Setting{"SharedMemory", Hardware::cpu, Transport::shared_memory},
                           Setting{"Gloo", Hardware::cpu, Transport::gloo},
                           Setting{"Tiers", Hardware::cpu, Transport::shared_memory, 2});
}

inline auto settings_with_cards() {
  return ::testing::Values(Setting{"Nccl", Hardware::gpu, Transport::nccl},
                           Setting{"Gloo", Hardware::gpu, Transport::gloo});
}

inline int card_count() {
  static const auto count = static_cast<int>(survey_gpus().gpus.size());
  return count;
}

inline c10::Device bind_device(Hardware hardware, int rank) {
  return hardware == Hardware::cpu ? c10::kCPU : bind_gpu(rank % card_count(), "the card");
}

using RankBody = std::function<void(Communicator&, c10::Device)>;

using WorkerBody = std::function<void(int id, const Connect&, c10::Device)>;

inline std::unique_ptr<Communicator> connect_hosts(const Rendezvous& rendezvous,
                                                   const Membership& member) {
  return connect(Transport::shared_memory, rendezvous, member);
}

// Even a group of one gets the real back end. Pipes are small, because buffers hide deadlocks.
inline void run_workers(const Setting& setting, int count, const WorkerBody& body) {
  KeyValueStore store;
  std::latch finished(count);
  const auto run = [&](int id) {
    const c10::Device device = bind_device(setting.hardware, id);
    auto* open = setting.transport == Transport::gloo ? connect_gloo : connect_shared_memory;
    if (setting.transport == Transport::nccl) open = connect_nccl;
    if (setting.workers_on_a_host > 0) open = connect_hosts;
    std::map<Group, std::unique_ptr<Communicator>> groups;
    const auto connect = [&](const Group& group) -> Communicator& {
      Membership member{rank_in(group, id), static_cast<int>(group.size()), device, 1024};
      for (const int other : setting.workers_on_a_host > 0 ? group : Group()) {
        member.hosts.push_back(other / setting.workers_on_a_host);
      }
      if (!groups[group]) groups[group] = open({store, fmt::format("{}", group)}, member);
      return *groups[group];
    };
    try {
      body(id, connect, device);
    } catch (const std::exception& error) {
      // Said at once, because the other ranks may now wait for ever.
      ADD_FAILURE() << "rank " << id << ": " << error.what();
    }
    finished.arrive_and_wait();
  };
  std::vector<std::future<void>> workers;
  workers.reserve(count);
  for (int id = 0; id < count; ++id) workers.push_back(std::async(std::launch::async, run, id));
  for (auto& worker : workers) worker.get();
}

inline void run_ranks(const Setting& setting, int size, const RankBody& body) {
  Group everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  run_workers(setting, size, [&](int, const Connect& connect, c10::Device device) {
    body(connect(everyone), device);
  });
}

class OnEachSetting : public ::testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    if (GetParam().hardware == Hardware::gpu && card_count() == 0) GTEST_SKIP() << "no GPU";
  }

  // NCCL needs a card for each rank.
  static bool has_room_for(int ranks) {
    return GetParam().transport != Transport::nccl || ranks <= card_count();
  }

  // In groups of one to four.
  static void in_groups(const RankBody& body) {
    for (int size = 1; size <= 4 && has_room_for(size); ++size) run_ranks(GetParam(), size, body);
  }
};

// Within `tolerance` of the largest expected value.
inline ::testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected,
                                        double tolerance = 1e-4) {
  if (actual.sizes() != expected.sizes()) return ::testing::AssertionFailure() << "shapes differ";
  const auto error = actual.cpu().sub(expected.cpu()).abs().max().item<double>();
  const auto scale = expected.cpu().abs().max().item<double>();
  if (error <= tolerance * scale) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << " in values up to " << scale;
}

}  // namespace abreast::engine::testing
