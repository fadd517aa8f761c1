#include "core/report/reading.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fields.h"
#include "base/json.h"
#include "core/report/files.h"
#include "core/report/verdict.h"

namespace abreast::engine {
namespace {

constexpr int64_t kMost = int64_t{1} << 53;

std::vector<Field> items(const Field& holder, const std::string& key) {
  return holder.has(key) ? holder[key].items() : std::vector<Field>();
}
double amount(const Field& holder, const std::string& key) {
  return holder.has(key) ? holder[key].amount() : 0;
}
int64_t count(const Field& holder, const std::string& key) {
  return holder.has(key) ? holder[key].integer(0, kMost) : 0;
}

DeviceRecord read_device(const Field& field) {
  DeviceRecord device{static_cast<int>(field["id"].integer(0)), field["name"].text(),
                      field["host"].text(), count(field, "memory_limit_bytes"),
                      count(field, "predicted_memory_bytes")};
  device.usage = {count(field, "samples"),
                  {},
                  count(field, "weight_bytes"),
                  count(field, "peak_memory_bytes"),
                  count(field, "peak_resident_bytes"),
                  amount(field, "compute_seconds"),
                  amount(field, "wait_seconds"),
                  amount(field, "input_seconds")};
  for (const Field& layer : items(field, "layers")) device.usage.layers.push_back(layer.text());
  for (const Field& span : items(field, "timeline")) {
    const std::vector<Field> parts = span.items();
    if (parts.size() != 4) throw span.error("must be an activity, a step, a start and a length");
    device.timeline.push_back(
        {parts[0].text(), "", parts[1].integer(0, kMost), parts[2].amount(), parts[3].amount()});
  }
  return device;
}

Division read_division(const Field& field) {
  Division division{.steps = 1, .divided_flops = amount(field, "divided_flops")};
  for (const Field& entry : items(field, "whole")) {
    division.undivided.push_back({entry["operator"].text(), entry["source"].text(),
                                  amount(entry, "flops"), amount(entry, "gathered_bytes")});
  }
  return division;
}

}  // namespace

RunReport read_report(std::string_view text, const std::string& name) {
  const Json json = parse_unbounded_json(text, name);
  const Field file(json, name);
  file.check_format(kReportFormat);
  RunReport report;
  report.status = file["status"].text();
  report.steps = count(file, "steps");
  report.batch_size = file["batch_size"].integer(1);
  report.micro_batch_size = count(file, "micro_batch_size");
  report.transport = file["transport"].text();
  report.samples_per_second = amount(file, "samples_per_second");
  report.predicted_samples_per_second = amount(file, "predicted_samples_per_second");
  report.profile_seconds = amount(file, "profile_seconds");
  report.link_test_seconds = amount(file, "link_test_seconds");
  // It may be beyond what a Field reads.
  if (file.has("seed") && !json["seed"].is_number_unsigned())
    throw file["seed"].error("must be a whole number of 0 or more");
  report.seed = json.value("seed", uint64_t{0});
  for (const Field& seconds : items(file, "epoch_seconds"))
    report.epoch_seconds.push_back(seconds.amount());
  report.link_bytes_per_second = amount(file, "link_bytes_per_second");
  for (const Field& row : file["history"].items()) {
    EpochRecord& record = report.history.emplace_back(EpochRecord{row["epoch"].integer(0, kMost)});
    for (const auto& [key, value] : row.entries()) {
      if (key != "epoch") record.scores.emplace_back(key, value.is_null() ? NAN : value.number());
    }
  }
  for (const Field& device : file["devices"].items()) report.devices.push_back(read_device(device));
  for (const Field& event : file["events"].items())
    report.events.push_back({event["kind"].text(), event["device"].text(), count(event, "step"),
                             event["message"].text()});
  for (const Field& link : items(file, "links")) {
    const auto end = [&](const char* key) {
      return static_cast<int>(link[key].integer(0, std::ssize(report.devices) - 1));
    };
    report.links.push_back({end("from"), end("to"), amount(link, "latency_seconds"),
                            amount(link, "bytes_per_second")});
  }
  if (file.has("layout")) {
    const Field layout = file["layout"];
    report.layout = {layout["stages"].integer(1), layout["pinned"].flag(),
                     layout["fits_one_device"].flag(), amount(layout, "single_samples_per_second"),
                     count(layout, "paying_batch_size")};
  }
  if (file.has("division") && !file["division"].is_null())
    report.division = read_division(file["division"]);
  report.verdict = judge_run(report);
  return report;
}

}  // namespace abreast::engine
