#include "runtime/profiler/rebalancing.h"

#include <cmath>

#include "core/plan/describe.h"

namespace abreast::engine {
namespace {

// Long beside a scheduler's time slice, and short beside anyone's patience.
constexpr double kWindowSeconds = 0.4;
// Shares of the time. Replicas that take rows from each other wait less, even if they need to.
constexpr double kIdleToSteal = 0.06;
constexpr double kIdleToStop = 0.01;

}  // namespace

Rebalancing::Rebalancing(Worker& worker, Plan& plan, std::vector<std::string> names)
    : worker_(worker),
      plan_(plan),
      names_(std::move(names)),
      applies_(Balancer::applies_to(plan)) {}

bool Rebalancing::switch_stealing(double idle) {
  Stealing& stealing = plan_.stealing;
  const bool wants = stealing.rows > 0 && idle > (stealing.is_on ? kIdleToStop : kIdleToSteal);
  if (wants && !std::exchange(has_stolen_, true)) {
    worker_.announce(Event{
        .kind = "rebalanced",
        .step = worker_.step,
        .message = fmt::format("the cores' speeds vary, so within a step they take rows from each "
                               "other, {} at a time",
                               stealing.rows)});
  }
  return std::exchange(stealing.is_on, wants) != wants;
}

bool Rebalancing::after_step() {
  if (!applies_ || --steps_left_ > 0) return false;
  steps_left_ = interval_;
  ActivityClock& clock = worker_.clock;
  clock.catch_up();  // so that every device's figures are of the same steps
  const double compute = clock.seconds(Activity::compute);
  const double total = compute + clock.seconds(Activity::wait) + clock.seconds(Activity::input);
  const auto before = std::exchange(last_, std::pair(compute, total));
  if (!before) return false;  // the first step is like no other

  const Group devices = plan_.devices();
  const auto figures =
      worker_.gather_on_host(devices, {compute - before->first, total - before->second});
  const double window = figures.front()[1];
  const double steps = static_cast<double>(interval_) * kWindowSeconds / std::max(window, 1e-6);
  steps_left_ = interval_ = std::max<int64_t>(1, std::llround(steps));
  if (window < kWindowSeconds / 2) return false;

  std::vector<double> busy_seconds(worker_.count);
  double idle = 1;
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    busy_seconds[devices[rank]] = figures[rank][0];
    idle -= figures[rank][0] / figures[rank][1] / static_cast<double>(devices.size());
  }
  const bool has_switched = switch_stealing(idle);
  if (!balancer_.observe(busy_seconds, plan_)) return has_switched;
  std::vector<std::string> stages;
  stages.reserve(plan_.stages.size());
  for (const Stage& stage : plan_.stages) stages.push_back(describe_shares(stage, names_));
  stages.erase(std::ranges::unique(stages).begin(), stages.end());
  worker_.announce(
      Event{.kind = "rebalanced",
            .step = worker_.step,
            .message = fmt::format("the shares are now {}", fmt::join(stages, ", then "))});
  return true;
}

}  // namespace abreast::engine
