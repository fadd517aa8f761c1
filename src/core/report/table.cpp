#include "core/report/table.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "core/report/verdict.h"

namespace abreast::engine {

std::string format_scores(const Scores& scores) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : scores) {
    const bool plain = value == 0 || (std::abs(value) >= 1e-3 && std::abs(value) < 1e5);
    parts.push_back(printable(name) +
                    (plain ? fmt::format(" {:.4f}", value) : fmt::format(" {:.3e}", value)));
  }
  return fmt::format("{}", fmt::join(parts, "  "));
}

std::string device_label(const RunReport& report, const DeviceRecord& device) {
  const auto is_elsewhere = [&](const DeviceRecord& other) { return other.host != device.host; };
  return printable(std::ranges::any_of(report.devices, is_elsewhere)
                       ? device.host + "/" + device.name
                       : device.name);
}

std::string device_table(const RunReport& report) {
  using Row = std::array<std::string, 6>;
  std::vector<Row> rows{{"device", "samples", "compute", "waiting", "input", "peak memory"}};
  for (const DeviceRecord& device : report.devices) {
    rows.push_back(
        {device_label(report, device), format_count(device.usage.samples),
         format_seconds(device.usage.compute_seconds), format_seconds(device.usage.wait_seconds),
         format_seconds(device.usage.input_seconds), format_bytes(device.usage.peak_memory_bytes)});
  }
  std::array<size_t, 6> widths{};
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table;
  for (const Row& row : rows) {
    table += fmt::format("{:<{}}", row[0], widths[0]);
    for (size_t i = 1; i < row.size(); ++i) table += fmt::format("   {:>{}}", row[i], widths[i]);
    table += '\n';
  }
  table += fmt::format("{} at {} samples a second\n", format_count(report.steps, "step"),
                       format_count(std::llround(report.samples_per_second)));
  if (report.division.steps > 0)
    table += fmt::format("{}\n", fmt::join(describe_division(report.division), "\n  "));
  if (const auto& verdict = report.verdict) {
    table += fmt::format("verdict: {}\n  bottleneck: {}; {}\n  what would help most: {}\n",
                         describe_speed_up(*verdict), describe_bottleneck(*verdict),
                         verdict->evidence, verdict->change);
  }
  return table;
}

}  // namespace abreast::engine
