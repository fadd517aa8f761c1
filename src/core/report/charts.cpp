#include "core/report/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/shape.h"
#include "core/report/files.h"
#include "core/report/markup.h"
#include "core/report/table.h"

namespace abreast::engine {
namespace {

using Points = std::vector<std::pair<double, double>>;

struct Scale {
  double least = INFINITY;
  double most = -INFINITY;

  void include(double value) {
    std::tie(least, most) = std::pair(std::min(least, value), std::max(most, value));
  }
  double place(double value, double from, double to) const {
    return from + (to - from) * (most > least ? (value - least) / (most - least) : 0.5);
  }
};

// With no more points than a chart has room for.
Points points_of(const RunReport& report, const std::string& name) {
  const auto stride = static_cast<size_t>(divide_up(std::ssize(report.history), 400));
  Points points;
  for (size_t row = (report.history.size() - 1) % stride; row < report.history.size();
       row += stride) {
    const auto& [epoch, scores] = report.history[row];
    const auto score = std::ranges::find(scores, name, &Scores::value_type::first);
    if (score == scores.end() || !std::isfinite(score->second)) continue;
    points.emplace_back(
        scores.front().first == "step" ? scores.front().second : static_cast<double>(epoch),
        score->second);
  }
  return points;
}

std::string curve_chart(const std::string& name, const std::array<Points, 2>& curves,
                        const char* unit) {
  Scale x;
  Scale y;
  for (const Points& points : curves) {
    for (const auto& [when, value] : points) {
      x.include(when);
      y.include(value);
    }
  }
  if (x.least > x.most) return "";
  std::string svg;
  for (const double part : {0.0, 0.5, 1.0}) {
    const double value = std::lerp(y.least, y.most, part);
    svg += fmt::format(
        R"(<path class="rule" d="M52 {0:.1f}H312"/><text x="46" y="{1:.1f}" text-anchor="end">{2:.3g}</text>)",
        y.place(value, 130, 10), y.place(value, 130, 10) + 4, value);
  }
  svg += fmt::format(
      R"(<text x="52" y="150">{0} {1}</text><text x="312" y="150" text-anchor="end">{2}</text>)",
      unit, x.least, x.most);
  for (const Points& points : curves) {
    std::string path;
    for (const auto& [when, value] : points)
      path += fmt::format("{}{:.1f} {:.1f}h0", path.empty() ? 'M' : 'L', x.place(when, 56, 308),
                          y.place(value, 130, 10));
    if (!path.empty())
      svg += fmt::format(R"(<path class="curve {}" d="{}"/>)",
                         &points == curves.data() ? "training" : "validation", path);
  }
  const auto last = [](const Points& points, const char* kind) {
    return points.empty() ? ""
                          : fmt::format(R"( <span class="key {0}">{0} {1:.4g}</span>)", kind,
                                        points.back().second);
  };
  return fmt::format(
      R"(<figure><figcaption><b>{0}</b>{1}{2}</figcaption><svg viewBox="0 0 320 156" role="img" aria-label="{0}">{3}</svg></figure>)",
      escaped(name), last(curves[0], "training"), last(curves[1], "validation"), svg);
}

}  // namespace

std::string curve_charts(const RunReport& report) {
  if (report.history.empty()) return "";
  const Scores& scores = report.history.front().scores;
  std::string charts;
  for (const auto& [name, value] : scores) {
    if (name == "step" || name.starts_with("val_")) continue;
    charts += curve_chart(name, {points_of(report, name), points_of(report, "val_" + name)},
                          scores.front().first == "step" ? "step" : "epoch");
  }
  return charts.empty() ? "" : R"(<div class="charts">)" + charts + "</div>";
}

std::string link_matrix(const RunReport& report) {
  if (report.links.empty()) return "";
  const auto count = static_cast<double>(report.devices.size());
  const double cell = std::clamp(720 / count, 4.0, 72.0);
  Scale rates;
  for (const LinkRecord& link : report.links) rates.include(link.bytes_per_second);
  std::string svg;
  const auto every = static_cast<int>(std::ceil(22 / cell));
  for (int id = 0; id < std::ssize(report.devices); id += every) {
    svg += fmt::format(
        R"(<text x="24" y="{0:.1f}" text-anchor="end">{2}</text><text x="{1:.1f}" y="14" text-anchor="middle">{2}</text>)",
        24 + cell * (id + 0.5), 30 + cell * (id + 0.5), id);
  }
  for (const LinkRecord& link : report.links) {
    const std::string rate = format_bytes(std::llround(link.bytes_per_second)) + "/s";
    const std::string title = escaped(fmt::format(
        "{} and {}: {}, {:.0f} us", device_label(report, report.devices[link.from]),
        device_label(report, report.devices[link.to]), rate, 1e6 * link.latency_seconds));
    for (const auto& [row, column] :
         {std::pair(link.from, link.to), std::pair(link.to, link.from)}) {
      svg += fmt::format(
          R"(<rect class="compute" x="{0:.1f}" y="{1:.1f}" width="{2:.1f}" height="{2:.1f}" opacity="{3:.2f}"><title>{4}</title></rect>)",
          30 + cell * column, 20 + cell * row, cell - 1,
          0.1 + 0.45 * link.bytes_per_second / std::max(1.0, rates.most), title);
      if (cell >= 64)
        svg +=
            fmt::format(R"(<text class="ink" x="{:.1f}" y="{:.1f}" text-anchor="middle">{}</text>)",
                        30 + cell * (column + 0.5), 24 + cell * (row + 0.5), rate);
    }
  }
  return fmt::format(
      R"(<p>By the devices' ids, from {0}/s to {1}/s. Stronger is faster.</p><svg viewBox="0 0 {2:.0f} {2:.0f}" style="max-width:{2:.0f}px" role="img" aria-label="links">{3}</svg>)",
      format_bytes(std::llround(rates.least)), format_bytes(std::llround(rates.most)),
      40 + cell * count, svg);
}

std::string timeline_chart(const RunReport& report) {
  Scale time{0, 0};
  Scale steps;
  std::vector<std::vector<Span>> lanes;
  for (const DeviceRecord& device : report.devices) {
    for (const Span& span : lanes.emplace_back(in_outline(device.timeline))) {
      time.include(span.begin + span.seconds);
      steps.include(static_cast<double>(span.step));
    }
  }
  if (time.most == 0) return "";
  const int height = lanes.size() > 8 ? 14 : 26;
  std::string svg;
  int top = 0;
  for (const DeviceRecord& device : report.devices) {
    svg += fmt::format(R"(<text x="24" y="{}" text-anchor="end">{}<title>{}</title></text>)",
                       top + height / 2 + 3, device.id, escaped(device_label(report, device)));
    for (const Span& span : lanes[&device - report.devices.data()]) {
      svg += fmt::format(R"(<rect class="{}" x="{:.1f}" y="{}" width="{:.2f}" height="{}"/>)",
                         escaped(span.activity), time.place(span.begin, 30, 960), top,
                         time.place(span.seconds, 0, 930), height - 3);
    }
    top += height;
  }
  return fmt::format(
      R"(<p>Steps {} to {}, which took {:.3g} ms, by the devices' ids.</p><svg viewBox="0 0 960 {}" role="img" aria-label="timeline">{}</svg>)",
      steps.least, steps.most, 1e3 * time.most, top, svg);
}

}  // namespace abreast::engine
