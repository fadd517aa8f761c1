// Prints the seconds that an all-reduce takes between the two cores that are named, through shared
// memory and through Gloo.

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <sched.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "runtime/device/stopwatch.h"
#include "support/ranks.h"

namespace abreast::engine::testing {
namespace {

double seconds_of(Communicator& group, int64_t bytes) {
  const at::Tensor values = at::zeros({bytes / 4});
  const int64_t calls = std::clamp<int64_t>((16 << 20) / bytes, 1, 100);
  std::vector<double> rounds(9);
  for (double& seconds : rounds) {
    const double start = wall_seconds(c10::kCPU);
    for (int64_t call = 0; call < calls; ++call) group.all_reduce(values).wait();
    seconds = (wall_seconds(c10::kCPU) - start) / static_cast<double>(calls);
  }
  return median(rounds);
}

void time_both(const std::array<int, 2>& cores) {
  nlohmann::ordered_json seconds;
  for (const Transport transport : {Transport::shared_memory, Transport::gloo}) {
    run_ranks({"", Hardware::cpu, transport}, 2, [&](Communicator& group, c10::Device) {
      cpu_set_t own{};
      CPU_SET(cores.at(group.rank()), &own);
      sched_setaffinity(0, sizeof own, &own);
      for (const int64_t bytes : {1 << 10, 1 << 16, 1 << 20, 1 << 23, 1 << 26}) {
        const double taken = seconds_of(group, bytes);
        const std::string size = bytes < 1 << 20 ? fmt::format("{} KiB", bytes >> 10)
                                                 : fmt::format("{} MiB", bytes >> 20);
        if (group.rank() == 0) seconds[size].push_back(taken);
      }
    });
  }
  std::cout << seconds << '\n';
}

}  // namespace
}  // namespace abreast::engine::testing

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc != 3) return 2;
  at::set_num_threads(1);
  abreast::engine::testing::time_both({std::stoi(argv[1]), std::stoi(argv[2])});
}
