#include "runtime/worker/link_test.h"

#include <ATen/ops/empty.h>

#include "base/random.h"
#include "base/text.h"
#include "runtime/comm/pairing.h"
#include "runtime/device/stopwatch.h"

namespace abreast::engine {
namespace {

// Whole numbers below `limit`, times `factor`.
at::Tensor pattern(RandomKey key, int64_t count, uint64_t limit, int factor = 1) {
  at::Tensor values = at::empty({count}, at::kFloat);
  auto* next = values.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i) next[i] = static_cast<float>(key.bits(i) % limit * factor);
  return values;
}

void check(const at::Tensor& arrived, const at::Tensor& expected, int other_end,
           const char* collective = "an all-reduce") {
  const at::Tensor found = arrived.cpu();
  int64_t wrong = 0;
  for (int64_t i = 0; i < expected.numel(); ++i) {
    wrong += found.const_data_ptr<float>()[i] == expected.const_data_ptr<float>()[i] ? 0 : 1;
  }
  if (wrong == 0) return;
  throw CorruptLink(other_end,
                    fmt::format("{} of {} came through {} corrupted", format_count(wrong),
                                format_count(expected.numel(), "value"),
                                other_end < 0 ? collective : "the link"));
}

template <typename Call>
double mean_seconds(const Worker& worker, int repeats, const Call& call) {
  const double start = wall_seconds(worker.device);
  for (int i = 0; i < repeats; ++i) call().wait();
  return (wall_seconds(worker.device) - start) / repeats;
}

// Calls `time` for ever larger counts of values, until the next would take too long. It must give
// the same answer in every worker that takes part.
void sweep_sizes(const Worker& worker, int peer, bool tells,
                 const std::function<double(int64_t count, int repeats)>& time,
                 int64_t most_bytes) {
  for (int64_t bytes = 8; bytes <= most_bytes; bytes *= 16) {
    const double seconds = time(bytes / int64_t{sizeof(float)}, bytes < 1 << 20 ? 10 : 3);
    if (tells) worker.send(LinkTimed{peer, bytes, seconds});
    if (seconds > 0.05) return;
  }
}

void test_pair(const Worker& worker, Communicator& everyone, int peer, int64_t count) {
  const auto message = [&](int from, int to) {
    return pattern(RandomKey(from).with(to), count, 1 << 24);
  };
  const at::Tensor out = message(worker.id, peer).to(worker.device);
  const at::Tensor in = out.new_zeros({count});
  everyone.exchange({{peer, out}}, {{peer, in}}).wait();
  check(in, message(peer, worker.id), peer);
}

// Returns the seconds that it took. The sums are small enough to be exact in any order.
double test_all_reduce(const Worker& worker, Communicator& everyone, int64_t count) {
  const auto factor = [](int id) { return 1 + id % 3; };
  int sum_of_factors = 0;
  for (int id = 0; id < worker.count; ++id) sum_of_factors += factor(id);
  const RandomKey key(count);
  const at::Tensor values = pattern(key, count, 1 << 10, factor(worker.id)).to(worker.device);
  worker.gather(worker.everyone(), {0});
  const double start = wall_seconds(worker.device);
  everyone.all_reduce(values).wait();
  const double seconds = wall_seconds(worker.device) - start;
  check(values, pattern(key, count, 1 << 10, sum_of_factors), -1);
  return seconds;
}

// NCCL has been known to put the parts in the order of the cards, and not of the ranks.
void test_all_gather(const Worker& worker, Communicator& everyone, int64_t count) {
  const at::Tensor expected = pattern(RandomKey(count), worker.count * count, 1 << 24);
  const at::Tensor mine = expected.narrow(0, worker.id * count, count).to(worker.device);
  const at::Tensor all = mine.new_zeros(expected.sizes());
  everyone.all_gather(mine, all).wait();
  check(all, expected, -1, "an all-gather");
}

double time_pair(const Worker& worker, Communicator& everyone, int peer, int64_t count,
                 int repeats) {
  const auto swap_number = [&](double mine) {
    const at::Tensor out = at::empty({1}, at::kFloat).fill_(mine).to(worker.device);
    const at::Tensor in = out.new_zeros({1});
    everyone.exchange({{peer, out}}, {{peer, in}}).wait();
    return std::max(in.item<double>(), out.item<double>());
  };
  test_pair(worker, everyone, peer, count);
  const at::Tensor values = at::empty({2, count}, at::kFloat).zero_().to(worker.device);
  swap_number(0);
  return swap_number(mean_seconds(worker, repeats, [&] {
    return everyone.exchange({{peer, values[0]}}, {{peer, values[1]}});
  }));
}

double time_all_reduce(const Worker& worker, Communicator& everyone, int64_t count, int repeats) {
  test_all_reduce(worker, everyone, count);
  const at::Tensor values = at::empty({count}, at::kFloat).zero_().to(worker.device);
  worker.gather(worker.everyone(), {0});
  const double seconds = mean_seconds(worker, repeats, [&] { return everyone.all_reduce(values); });
  return std::ranges::max(worker.gather(worker.everyone(), {seconds})).front();
}

}  // namespace

void sweep_links(const Job& job, const Worker& worker) {
  const at::Tensor values = pattern(RandomKey(0), 64, 1 << 10);
  if (!values.to(worker.device).mul(2).cpu().equal(values.mul(2)))
    throw Error(Failure::device, "it computes wrong values");
  if (worker.count == 1) return;
  worker.heartbeat.set_step_seconds(1);
  const int64_t most_bytes = job.attempt.topology.has_gpus() ? 128 << 20 : 8 << 20;
  Communicator& everyone = worker.connect(worker.everyone());
  for (const int round : pairing_rounds(worker.count, /*most=*/64)) {
    const int peer = worker.id ^ round;
    const auto time = [&](int64_t count, int repeats) {
      return time_pair(worker, everyone, peer, count, repeats);
    };
    if (peer < worker.count) sweep_sizes(worker, peer, worker.id < peer, time, most_bytes);
    worker.gather(worker.everyone(), {0});
  }
  const auto time = [&](int64_t count, int repeats) {
    return time_all_reduce(worker, everyone, count, repeats);
  };
  sweep_sizes(worker, -1, worker.id == 0, time, most_bytes);
}

LinksPassed test_links(const Worker& worker, int64_t large_bytes) {
  Communicator& everyone = worker.connect(worker.everyone());
  const int64_t large = large_bytes / int64_t{sizeof(float)};
  for (const int round : pairing_rounds(worker.count, /*most=*/64)) {
    if ((worker.id ^ round) >= worker.count) continue;
    for (const int64_t count : {int64_t{1}, large}) {
      test_pair(worker, everyone, worker.id ^ round, count);
    }
  }
  test_all_reduce(worker, everyone, 1);
  const double seconds = test_all_reduce(worker, everyone, 4 * large);
  test_all_gather(worker, everyone, divide_up(large, worker.count));
  worker.gather(worker.everyone(), {0});
  return {static_cast<double>(4 * large_bytes) / seconds};
}

}  // namespace abreast::engine
