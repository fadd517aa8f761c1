#include "core/report/files.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include "base/error.h"
#include "base/json.h"

namespace abreast::engine {
namespace {

Json with_scores(Json object, const Scores& scores) {
  for (const auto& [name, value] : scores) object[name] = value;
  return object;
}

Json timeline_json(const std::vector<Span>& spans) {
  const auto rounded = [](double seconds) { return std::round(seconds * 1e7) / 1e7; };
  Json json = Json::array();
  for (const Span& span : in_outline(spans))
    json.push_back({span.activity, span.step, rounded(span.begin), rounded(span.seconds)});
  return json;
}

Json verdict_json(const std::optional<RunVerdict>& verdict) {
  if (!verdict) return nullptr;
  return {{"bottleneck", verdict->bottleneck},
          {"device", verdict->device},
          {"evidence", verdict->evidence},
          {"change", verdict->change},
          {"speed_up", verdict->speed_up ? Json(*verdict->speed_up) : Json()},
          {"measured", verdict->is_measured}};
}

// The figures are those of one step.
Json division_json(const Division& division) {
  if (division.steps == 0) return nullptr;
  Json whole = Json::array();
  for (const auto& [name, source, flops, bytes] : division.costliest(division.undivided.size())) {
    whole.push_back(
        {{"operator", name}, {"source", source}, {"flops", flops}, {"gathered_bytes", bytes}});
  }
  return {{"divided_fraction", division.divided_fraction()},
          {"divided_flops", division.divided_flops / static_cast<double>(division.steps)},
          {"whole", whole}};
}

}  // namespace

std::vector<Span> in_outline(const std::vector<Span>& spans) {
  constexpr size_t kMostSpans = 400;
  std::vector<Span> outline;
  for (const Span& span : spans) {
    if (span.step >= spans.front().step + kOutlinedSteps) break;
    if (!outline.empty() && outline.back().activity == span.activity &&
        outline.back().step == span.step) {
      outline.back().seconds += span.seconds;
      continue;
    }
    if (outline.size() == kMostSpans) break;
    outline.push_back({span.activity, "", span.step, span.begin, span.seconds});
  }
  return outline;
}

std::string report_json(const RunReport& report) {
  Json json{{"format", kReportFormat},
            {"status", report.status},
            {"steps", report.steps},
            {"batch_size", report.batch_size},
            {"micro_batch_size", report.micro_batch_size},
            {"seed", report.seed},
            {"transport", report.transport},
            {"samples_per_second", report.samples_per_second},
            {"predicted_samples_per_second", report.predicted_samples_per_second},
            {"profile_seconds", report.profile_seconds},
            {"link_test_seconds", report.link_test_seconds},
            {"link_bytes_per_second", report.link_bytes_per_second},
            {"verdict", verdict_json(report.verdict)},
            {"layout",
             {{"stages", report.layout.stages},
              {"pinned", report.layout.is_pinned},
              {"fits_one_device", report.layout.fits_one_device},
              {"single_samples_per_second", report.layout.single_samples_per_second},
              {"paying_batch_size", report.layout.paying_batch_size}}},
            {"division", division_json(report.division)},
            {"history", Json::array()},
            {"epoch_seconds", report.epoch_seconds},
            {"devices", Json::array()},
            {"links", Json::array()},
            {"events", Json::array()}};
  for (const auto& [from, to, latency, rate] : report.links) {
    json["links"].push_back(
        {{"from", from}, {"to", to}, {"latency_seconds", latency}, {"bytes_per_second", rate}});
  }
  for (const auto& [epoch, scores] : report.history) {
    json["history"].push_back(with_scores({{"epoch", epoch}}, scores));
  }
  for (const DeviceRecord& device : report.devices) {
    json["devices"].push_back({{"id", device.id},
                               {"name", device.name},
                               {"host", device.host},
                               {"samples", device.usage.samples},
                               {"layers", device.usage.layers},
                               {"weight_bytes", device.usage.weight_bytes},
                               {"memory_limit_bytes", device.memory_limit_bytes},
                               {"predicted_memory_bytes", device.predicted_memory_bytes},
                               {"peak_memory_bytes", device.usage.peak_memory_bytes},
                               {"peak_resident_bytes", device.usage.peak_resident_bytes},
                               {"compute_seconds", device.usage.compute_seconds},
                               {"wait_seconds", device.usage.wait_seconds},
                               {"input_seconds", device.usage.input_seconds},
                               {"timeline", timeline_json(device.timeline)}});
  }
  for (const auto& [kind, device, step, message] : report.events) {
    json["events"].push_back(
        {{"kind", kind}, {"device", device}, {"step", step}, {"message", message}});
  }
  return to_pretty(json);
}

std::string csv_text(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, "'");
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

std::string history_csv(const RunReport& report) {
  std::string csv = "epoch";
  // Only some epochs may have been validated.
  const auto fullest = std::ranges::max_element(
      report.history, {}, [](const EpochRecord& row) { return row.scores.size(); });
  if (fullest == report.history.end()) return csv + '\n';
  for (const auto& [name, value] : fullest->scores) csv += ',' + csv_text(name);
  for (const auto& [epoch, scores] : report.history) {
    csv += fmt::format("\n{}", epoch);
    auto next = scores.begin();
    for (const auto& [name, unused] : fullest->scores) {
      csv += ',';
      if (next != scores.end() && next->first == name) csv += fmt::format("{}", next++->second);
    }
  }
  return csv + '\n';
}

std::string scores_json(const Scores& scores) {
  return to_line(with_scores(Json::object(), scores)) + '\n';
}

}  // namespace abreast::engine
