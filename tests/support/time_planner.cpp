// Prints the seconds that planning 1,000 nodes on 1,024 devices takes, for the benchmarks.

#include <chrono>

#include "base/error.h"
#include "core/plan/planner.h"
#include "support/made_up_hardware.h"

int main() try {
  using namespace abreast::engine;
  const testing::MadeUpModel model = testing::made_up_large_model();
  for (const int slow_every : {0, 3}) {
    const Profile profile = testing::made_up_cluster(model, 1024, slow_every);
    const PlanRequest request{.batch_size = 32'768, .optimizer_slots = 2, .overlap = true};
    const auto start = std::chrono::steady_clock::now();
    if (!find_plan(CostModel(model.graph, profile, request)).chosen) return 1;
    fmt::print("{}\n",
               std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
