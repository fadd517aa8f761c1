#include "core/plan/explanation.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr std::array kFamilyNames{"one device",
                                  "one worker on all the cores",
                                  "replicas on some devices",
                                  "replicas on all devices",
                                  "replicas with a sharded optimizer",
                                  "gradient accumulation",
                                  "recomputation",
                                  "a pipeline",
                                  "a pipeline with replicas"};
constexpr double kQuickLook = 0.02;  // of the planner's effort

std::string bytes(double count) {
  return format_bytes(std::llround(count));
}

bool is_pinned(const PlanRequest& request) {
  return !request.shares.empty() || !request.placement.empty();
}

std::string shortfall(const CostModel& model, const Prediction& prediction) {
  int worst = 0;
  const auto excess = [&](int device) {
    const double needed = prediction.memory_bytes[device];
    return needed == 0 ? -INFINITY : needed - model.budget(device);
  };
  for (int device = 1; device < std::ssize(prediction.memory_bytes); ++device) {
    if (excess(device) > excess(worst)) worst = device;
  }
  return fmt::format("needs {} on {}, which has {} for tensors",
                     bytes(prediction.memory_bytes[worst]), device_names(model.profile())[worst],
                     bytes(std::max(0.0, model.budget(worst))));
}

std::string why_not(const CostModel& model, const Candidate& other, const Candidate& chosen) {
  const Prediction& prediction = other.prediction;
  if (!prediction.fits()) return "it " + shortfall(model, prediction);
  const double ratio = prediction.step_seconds / chosen.prediction.step_seconds;
  if (ratio < 1.01) {
    return model.is_layerwise(other.plan.micro_batch_size) &&
                   !model.is_layerwise(chosen.plan.micro_batch_size)
               ? "its micro-batches would have to go layer by layer"
               : "it is no faster to speak of";
  }
  const double on_links = prediction.link_seconds / prediction.step_seconds;
  return fmt::format(
      "it takes {:.2f} times as long{}", ratio,
      on_links < 0.1 ? "" : fmt::format(", {:.0f}% of that on links", 100 * on_links));
}

std::string why_untried(const CostModel& model, Family family) {
  if (family == Family::accumulation || family == Family::recomputation) {
    return "it only saves memory, which is not needed";
  }
  return is_pinned(model.request()) ? "--shares or --place rules it out" : "";
}

// The plan for another request, if one fits.
std::optional<Candidate> what_if(const CostModel& model, const PlanRequest& request) {
  const Search search = find_plan(CostModel(model.graph(), model.profile(), request), kQuickLook);
  if (!search.chosen) return std::nullopt;
  return search.best.at(*search.chosen);
}

Explanation::Idle why_idle(const CostModel& model, const Plan& plan, int device) {
  if (is_pinned(model.request())) return {device, "--place leaves it out"};
  const Load everything{.nodes = {0, model.node_count()}};
  if (plan.stages.size() == 1 &&
      model.footprint(device, everything, 1).total() > model.budget(device)) {
    return {device, "it cannot hold a copy of the model, and a pipeline would be slower", true};
  }
  const Replica& busiest = *std::ranges::max_element(plan.stages[0].replicas, {}, &Replica::share);
  const double slower = model.seconds(device, everything, busiest.share) /
                        model.seconds(busiest.device, everything, busiest.share);
  return {device,
          fmt::format("{}at batch {}, keeping it in step would cost more time than it would save",
                      slower < 2 ? ""
                                 : fmt::format("it is {:.0f} times slower than {}, and ", slower,
                                               device_names(model.profile())[busiest.device]),
                      format_count(plan.batch_size)),
          slower >= 1.5};
}

std::vector<Explanation::Idle> find_idle(const CostModel& model, const Plan& plan) {
  const auto& devices = model.profile().devices;
  const Group used = plan.devices();
  std::vector<Explanation::Idle> idle;
  for (int device = 0; device < std::ssize(devices) && !devices[used[0]].is_all_cores; ++device) {
    if (devices[device].is_all_cores || std::ranges::binary_search(used, device)) continue;
    idle.push_back(why_idle(model, plan, device));
  }
  const auto is_open = [](const Explanation::Idle& entry) { return entry.paying_batch_size == 0; };
  PlanRequest larger = model.request();
  for (int round = 0; round < 10 && !is_pinned(larger) && std::ranges::any_of(idle, is_open);
       ++round) {
    larger.batch_size *= 2;
    larger.micro_batch_size *= 2;
    const std::optional<Candidate> then = what_if(model, larger);
    const Group used_then = then ? then->plan.devices() : Group();
    for (Explanation::Idle& entry : idle) {
      const bool is_used = std::ranges::binary_search(used_then, entry.device) ||
                           (then && devices[used_then[0]].is_all_cores);
      if (is_open(entry) && is_used) entry.paying_batch_size = larger.batch_size;
    }
  }
  return idle;
}

std::vector<std::string> find_advice(const CostModel& model, const Search& search) {
  const Candidate& chosen = search.best.at(*search.chosen);
  std::vector<std::string> advice;
  if (model.statistics_count({0, model.node_count()}) == 0) return advice;
  const auto suggest = [&](const Candidate& other, const std::string& option, const char* price) {
    const double gain = chosen.prediction.step_seconds / other.prediction.step_seconds;
    if (gain < 1.1 || !other.prediction.fits()) return;
    advice.push_back(fmt::format("{} would be {:.1f} times as fast, but {}", option, gain, price));
  };
  if (PlanRequest local = model.request(); local.batch_norm == BatchNorm::global) {
    local.batch_norm = BatchNorm::local;
    if (const std::optional<Candidate> then = what_if(model, local)) {
      suggest(*then, "--batch-norm local", "each device would normalise by its own samples");
    }
  }
  return advice;
}

}  // namespace

Explanation explain(const CostModel& model, const Search& search) {
  const Candidate& chosen = search.best.at(*search.chosen);
  Explanation explanation{.family = kFamilyNames[static_cast<size_t>(*search.chosen)],
                          .chosen = chosen,
                          .idle = find_idle(model, chosen.plan),
                          .advice = find_advice(model, search)};
  for (size_t index = 0; index < kFamilyNames.size(); ++index) {
    const auto family = static_cast<Family>(index);
    const auto tried = search.best.find(family);
    if (tried == search.best.end()) {
      const std::string reason = why_untried(model, family);
      if (!reason.empty()) explanation.rejected.push_back({kFamilyNames[index], reason});
      continue;
    }
    const Prediction& prediction = tried->second.prediction;
    if (family == Family::one_device && prediction.fits()) {
      explanation.speed_up = prediction.step_seconds / chosen.prediction.step_seconds;
    }
    if (family == search.chosen) continue;
    explanation.rejected.push_back(
        {kFamilyNames[index], why_not(model, tried->second, chosen), prediction.step_seconds});
  }
  return explanation;
}

Error does_not_fit(const CostModel& model, const Search& search, const std::string& optimizer) {
  const PlanRequest& request = model.request();
  const auto [weights, gradients] = model.weights({0, model.node_count()});
  const double state = gradients * request.optimizer_slots;
  int64_t have = 0;
  int64_t count = 0;
  for (const ProfiledDevice& device : model.profile().devices) {
    if (device.is_all_cores) continue;
    have += device.memory_bytes;
    ++count;
  }
  std::string message = fmt::format(
      "the model needs {} to {}, and {}\n  parameters {}", bytes(weights + gradients + state),
      request.training ? "train" : "run",
      count == 1 ? fmt::format("the device has {}", format_bytes(have))
                 : fmt::format("the {} devices have {} together", count, format_bytes(have)),
      bytes(weights));
  if (request.training) message += ", gradients " + bytes(gradients);
  if (state > 0) message += fmt::format(", {} state {}", optimizer, bytes(state));
  if (!search.best.empty()) {
    const auto nearest = std::ranges::min_element(
        search.best, {}, [](const auto& entry) { return entry.second.prediction.overflow_bytes; });
    message += fmt::format("\n  with activations, the nearest plan ({}) {}",
                           kFamilyNames[static_cast<size_t>(nearest->first)],
                           shortfall(model, nearest->second.prediction));
  }

  std::vector<std::string> remedies;
  if (!request.shares.empty()) remedies.emplace_back("leave out --shares");
  if (!request.placement.empty()) remedies.emplace_back("change --place");
  if (request.micro_batch_size > 0) remedies.emplace_back("leave out --micro-batches");
  remedies.emplace_back("add a device");
  if (state > 0)
    remedies.push_back(fmt::format("use --optimizer sgd ({})", bytes(weights + gradients)));
  return Error(Failure::memory, "{}", message)
      .with_hint(fmt::format("{}, or raise --memory-limit", fmt::join(remedies, ", ")));
}

}  // namespace abreast::engine
