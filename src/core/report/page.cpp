#include "core/report/page.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/report/charts.h"
#include "core/report/markup.h"
#include "core/report/table.h"
#include "core/report/verdict.h"

namespace abreast::engine {
namespace {

// The three colours stay apart for the colour-blind.
constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Abreast: run report</title>
<style>
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5d6879; --line: #dde2ea; --card: #f4f6fa; --page: #fff;
  --compute: #2a74c9; --wait: #e8962e; --input: #b2498f }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --soft: #9aa5b5; --line: #323a47; --card: #1d232d; --page: #13171e } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 960px;
  margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 15px; font-weight: 400; color: var(--soft) } h2 { font-size: 17px; margin: 26px 0 8px } p { margin: 6px 0 }
#verdict { background: var(--card); border-left: 4px solid var(--compute); padding: 10px 16px } #verdict h2 { margin: 4px 0; font-size: 21px }
.scrolls { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th { text-align: left; color: var(--soft); font-weight: 400; white-space: nowrap }
th, td { padding: 3px 14px 3px 0; border-bottom: 1px solid var(--line); vertical-align: top } .short { white-space: nowrap }
.bar { display: flex; height: 12px; margin-top: 5px; min-width: 90px; background: var(--line) } .wide { width: 32% }
.compute { background: var(--compute); fill: var(--compute) } .wait { background: var(--wait); fill: var(--wait) }
.input { background: var(--input); fill: var(--input) } .memory { background: var(--soft) }
.key { color: var(--soft); background: none; margin-left: 8px; white-space: nowrap }
.key::before { content: ""; display: inline-block; width: 10px; height: 10px; margin-right: 4px; background: var(--compute) }
.key.wait::before, .key.validation::before { background: var(--wait) } .key.input::before { background: var(--input) }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 380px), 1fr)); gap: 12px 32px } figure { margin: 0 }
svg { width: 100%; display: block } text { font-size: 11px; fill: var(--soft) } .charts text { font-size: 9px } .ink { fill: var(--ink) }
.rule { stroke: var(--line) } .curve { fill: none; stroke: var(--compute); stroke-width: 2; stroke-linecap: round; stroke-linejoin: round }
.curve.validation { stroke: var(--wait) } summary { cursor: pointer }
</style>
)";

constexpr std::string_view kKeys =
    R"(<span class="key">computing</span><span class="key wait">waiting</span><span class="key input">input</span>)";

std::string section(const char* id, const char* title, const std::string& body,
                    const char* otherwise) {
  return fmt::format("<section id=\"{}\"><h2>{}</h2>{}</section>\n", id, title,
                     body.empty() ? fmt::format("<p>{}</p>", otherwise) : body);
}

std::string table(const std::string& heads, const std::string& rows) {
  return rows.empty() ? ""
                      : fmt::format("<div class=\"scrolls\"><table><tr>{}</tr>\n{}</table></div>",
                                    heads, rows);
}

std::string sentence(std::string text) {
  if (!text.empty() && text.find(':') >= text.find(' '))  // which a device's name fails
    text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return escaped(text);
}

std::string verdict(const RunReport& report) {
  std::string body = "<h2>It has taken no step yet</h2>";
  if (const auto& verdict = report.verdict) {
    body = fmt::format(
        "<h2>{}</h2><p><b>Bottleneck: {}.</b> {}.</p><p><b>What would help most:</b> {}.</p>",
        sentence(describe_speed_up(*verdict)), escaped(describe_bottleneck(*verdict)),
        sentence(verdict->evidence), escaped(verdict->change));
  }
  for (const Event& event : report.events) {
    if (event.kind == "error")
      body += fmt::format("<p><b>It failed:</b> {}</p>", escaped(event.message));
  }
  return "<section id=\"verdict\">" + body + "</section>\n";
}

std::string bar(const char* kind, double value, double whole, const std::string& title) {
  return fmt::format(R"(<div class="{}" style="width:{:.1f}%" title="{}"></div>)", kind,
                     whole > 0 ? std::min(100.0, 100 * value / whole) : 0, title);
}

std::string devices(const RunReport& report) {
  std::string rows;
  for (const DeviceRecord& device : report.devices) {
    const DeviceUsage& usage = device.usage;
    const double seconds = usage.compute_seconds + usage.wait_seconds + usage.input_seconds;
    std::string time;
    for (const auto& [kind, own] : {std::pair("compute", usage.compute_seconds),
                                    {"wait", usage.wait_seconds},
                                    {"input", usage.input_seconds}})
      time += bar(kind, own, seconds, format_seconds(own));
    const std::string limit =
        device.memory_limit_bytes > 0 ? " of " + format_bytes(device.memory_limit_bytes) : "";
    rows += fmt::format(
        R"(<tr><td class="short">{}</td><td>{}</td><td class="short">{}</td><td class="wide"><div class="bar">{}</div></td><td class="short">{}</td><td><div class="bar">{}</div></td><td class="short">{}{}</td></tr>)"
        "\n",
        device.id, escaped(device_label(report, device)), format_count(usage.samples), time,
        seconds > 0 ? fmt::format("{:.0f}%", 100 * usage.compute_seconds / seconds) : "idle",
        bar("memory", static_cast<double>(usage.peak_memory_bytes),
            static_cast<double>(device.memory_limit_bytes), ""),
        format_bytes(usage.peak_memory_bytes), limit);
  }
  return table(fmt::format("<th>Id</th><th>Device</th><th>Samples</th><th>{}</th><th>Busy</th><th "
                           "colspan=\"2\">Peak memory</th>",
                           kKeys),
               rows);
}

std::string folded(const std::vector<std::string>& names) {
  constexpr size_t kShown = 8;
  if (names.size() <= kShown) return escaped(list_some(names, kShown));
  return fmt::format("<details><summary>{} to {} ({})</summary>{}</details>",
                     escaped(names.front()), escaped(names.back()), names.size(),
                     escaped(list_some(names, names.size())));
}

// Replicas share a row.
std::string placement(const RunReport& report) {
  std::vector<std::pair<const DeviceUsage*, std::vector<std::string>>> groups;
  for (const DeviceRecord& device : report.devices) {
    if (device.usage.layers.empty()) continue;
    auto group = std::ranges::find_if(
        groups, [&](const auto& other) { return other.first->layers == device.usage.layers; });
    if (group == groups.end()) group = groups.insert(group, {&device.usage, {}});
    group->second.push_back(device_label(report, device));
  }
  std::string rows;
  for (const auto& [usage, names] : groups) {
    rows += fmt::format("<tr><td>{}</td><td>{}</td><td class=\"short\">{}</td></tr>\n",
                        folded(names), folded(usage->layers), format_bytes(usage->weight_bytes));
  }
  return table("<th>Devices</th><th>Layers</th><th>Weights on each</th>", rows);
}

std::string division(const Division& division) {
  constexpr size_t kMostRows = 20;
  if (division.steps == 0) return "";
  std::string rows;
  for (const auto& [name, source, flops, bytes] : division.costliest(kMostRows)) {
    rows += fmt::format(
        "<tr><td>{}</td><td>{}</td><td class=\"short\">{}</td><td class=\"short\">{}</td></tr>\n",
        escaped(name), escaped(source), format_count(std::llround(flops)),
        format_bytes(std::llround(bytes)));
  }
  const std::string head =
      "<th>Ran whole</th><th>Where</th><th>Operations in a step</th><th>Gathered in a step</th>";
  return section("division", "Your code",
                 fmt::format("<p>{}.</p>{}", describe_division(division).front(),
                             rows.empty() ? "" : table(head, rows)),
                 "");
}

std::string events(const RunReport& report) {
  std::string rows;
  for (const auto& [kind, device, step, message] : report.events) {
    rows += fmt::format(
        "<tr><td class=\"short\">{}</td><td class=\"short\">{}</td><td>{}</td><td>{}</td></tr>\n",
        format_count(step), escaped(kind), escaped(device), escaped(message));
  }
  return table("<th>Step</th><th>Kind</th><th>Device</th><th>What happened</th>", rows);
}

}  // namespace

std::string report_html(const RunReport& report) {
  const std::string timeline = timeline_chart(report);
  return fmt::format(
             "{}<h1><b>Abreast</b> &middot; {} &middot; {} of {} on {} &middot; {} samples a "
             "second</h1>\n",
             kHead, escaped(report.status), format_count(report.steps, "step"),
             format_count(report.batch_size, "sample"),
             format_count(std::ssize(report.devices), "device"),
             format_count(std::llround(report.samples_per_second))) +
         verdict(report) +
         section("curves", "Loss and metrics", curve_charts(report), "No epoch has ended yet.") +
         section("devices", "Time and memory", devices(report), "None has started.") +
         section("timeline", "A few steps",
                 timeline.empty() ? "" : timeline + "<p>" + std::string(kKeys) + "</p>",
                 "The run has had too few steps.") +
         division(report.division) +
         section("placement", "Layers", placement(report), "None has been placed.") +
         section("links", "Links", link_matrix(report),
                 report.devices.size() > 1 ? "The plan was pinned, so they were not timed. "
                                             "<code>abreast doctor</code> does that."
                                           : "One device has none.") +
         section("events", "Faults, recoveries and notes", events(report), "There were none.") +
         "</html>\n";
}

}  // namespace abreast::engine
