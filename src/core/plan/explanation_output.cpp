#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "core/plan/describe.h"
#include "core/plan/explanation.h"
#include "core/plan/plan_file.h"

namespace abreast::engine {
namespace {

double samples_per_second(const Candidate& candidate) {
  return static_cast<double>(candidate.plan.batch_size) / candidate.prediction.step_seconds;
}

}  // namespace

std::string Explanation::Idle::text() const {
  if (paying_batch_size == 0) return reason;
  return fmt::format("{}; it would pay from --batch-size {}", reason, paying_batch_size);
}

std::string explanation_text(const CostModel& model, const Explanation& explanation) {
  const std::vector<std::string> names = device_names(model.profile());
  const auto& [plan, prediction] = explanation.chosen;
  std::string text = fmt::format("plan: {}\n  {}\n", explanation.family,
                                 fmt::join(describe_plan(model.graph(), plan, names), "\n  "));
  text += fmt::format("\npredicted: {:.3g} ms a step, {} samples a second",
                      1e3 * prediction.step_seconds,
                      format_count(std::llround(samples_per_second(explanation.chosen))));
  if (explanation.speed_up > 1)
    text += fmt::format(", {:.2f} times one device", explanation.speed_up);
  for (const int device : plan.devices()) {
    text += fmt::format("\n  {}: {} of {}", names[device],
                        format_bytes(std::llround(prediction.memory_bytes[device])),
                        format_bytes(model.profile().devices[device].memory_bytes));
  }
  text += "\n\nrejected:\n";
  for (const auto& [candidate, reason, seconds] : explanation.rejected) {
    text += fmt::format("  {}: {}\n", candidate, reason);
  }
  if (!explanation.idle.empty()) text += "\nidle:\n";
  for (const Explanation::Idle& idle : explanation.idle) {
    text += fmt::format("  {}: {}\n", names[idle.device], idle.text());
  }
  if (model.is_layerwise(plan.micro_batch_size))
    text += fmt::format("\nnote: {}\n", describe_layerwise(model.graph(), plan));
  for (const std::string& line : explanation.advice) text += fmt::format("\nnote: {}\n", line);
  return printable(text);
}

std::string explanation_json(const CostModel& model, const Explanation& explanation) {
  const std::vector<std::string> names = device_names(model.profile());
  const auto& [plan, prediction] = explanation.chosen;
  Json json = plan_json(store_plan(plan, model.profile().rewrites, model.profile()), model.graph());
  json["kind"] = explanation.family;
  json["predicted"] = {{"step_seconds", prediction.step_seconds},
                       {"samples_per_second", samples_per_second(explanation.chosen)},
                       {"devices", Json::array()}};
  for (const int device : plan.devices()) {
    json["predicted"]["devices"].push_back(
        {{"id", model.profile().devices[device].is_all_cores ? 0 : device},
         {"name", names[device]},
         {"peak_memory_bytes", std::llround(prediction.memory_bytes[device])},
         {"memory_limit_bytes", model.profile().devices[device].memory_bytes}});
  }
  json["rejected"] = json["idle"] = Json::array();
  for (const auto& [candidate, reason, seconds] : explanation.rejected) {
    json["rejected"].push_back({{"kind", candidate},
                                {"reason", reason},
                                {"step_seconds", seconds > 0 ? Json(seconds) : Json()}});
  }
  for (const auto& [device, reason, is_handicapped, batch_size] : explanation.idle) {
    json["idle"].push_back({{"id", device},
                            {"name", names[device]},
                            {"reason", reason},
                            {"paying_batch_size", batch_size > 0 ? Json(batch_size) : Json()}});
  }
  json["advice"] = explanation.advice;
  return to_pretty(json);
}

}  // namespace abreast::engine
