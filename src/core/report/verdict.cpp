#include "core/report/verdict.h"

#include <algorithm>
#include <cmath>

#include <map>
#include "base/error.h"
#include "base/shape.h"
#include "base/text.h"
#include "core/report/table.h"

namespace abreast::engine {
namespace {

// Less of the time than this is nobody's bottleneck.
constexpr double kNotable = 0.15;

double total(const DeviceUsage& usage) {
  return usage.compute_seconds + usage.wait_seconds + usage.input_seconds;
}
double waiting(const DeviceRecord& device) {
  return device.usage.wait_seconds / total(device.usage);
}
double starving(const DeviceRecord& device) {
  return device.usage.input_seconds / total(device.usage);
}
std::string percent(double part) {
  return fmt::format("{:.0f}%", 100 * part);
}

class Judge {
 public:
  explicit Judge(const RunReport& report) : report_(report) {
    std::ranges::copy_if(report.devices, std::back_inserter(active_),
                         [](const DeviceRecord& device) {
                           return device.usage.samples > 0 && total(device.usage) > 0;
                         });
  }

  std::optional<RunVerdict> run() const {
    if (active_.empty()) return std::nullopt;
    RunVerdict verdict = find_bottleneck();
    verdict.is_measured =
        active_.size() == 1 && report_.devices.size() == 1 && report_.layout.stages == 1;
    if (report_.layout.fits_one_device) verdict.speed_up = active_.size() == 1 ? 1 : speed_up();
    return verdict;
  }

 private:
  std::string name(const DeviceRecord& device) const { return device_label(report_, device); }
  bool is_pipeline() const { return report_.layout.stages > 1 && active_.size() > 1; }

  int64_t micro_batches() const {
    return divide_up(report_.batch_size, std::max<int64_t>(1, report_.micro_batch_size));
  }

  // The part of the time that even stages would wait.
  double bubble() const {
    const auto hops = static_cast<double>(is_pipeline() ? report_.layout.stages - 1 : 0);
    return hops / (static_cast<double>(micro_batches()) + hops);
  }

  // In a pipeline each stage counts every sample.
  double samples() const {
    double count = 0;
    for (const DeviceRecord& device : active_) count += static_cast<double>(device.usage.samples);
    return count / static_cast<double>(is_pipeline() ? report_.layout.stages : 1);
  }

  // Of all the computing, by a device with this share of the samples.
  double part_done(double share) const {
    const double divided = report_.division.divided_fraction();
    return 1 - divided + divided * share;
  }

  // One device would do all the computing at the best rate that any showed, and all the reading.
  double speed_up() const {
    double took = 0;
    double computing = is_pipeline() ? 0 : INFINITY;
    double reading = is_pipeline() ? 0 : INFINITY;
    for (const auto& device : active_) {
      const DeviceUsage& usage = device.usage;
      const double scale = samples() / static_cast<double>(usage.samples);
      took = std::max(took, total(usage));
      computing = is_pipeline() ? computing + usage.compute_seconds
                                : std::min(computing, usage.compute_seconds / part_done(1 / scale));
      reading = is_pipeline() ? std::max(reading, usage.input_seconds)
                              : std::min(reading, usage.input_seconds * scale);
    }
    // The profile knows what a larger share saves. Only its ratio is used, since speeds drift.
    if (const double single = report_.layout.single_samples_per_second; single > 0) {
      const DeviceUsage busiest = std::ranges::min(active_, {}, waiting).usage;
      computing = std::min(computing, (busiest.compute_seconds + busiest.wait_seconds) *
                                          report_.predicted_samples_per_second / single);
    }
    return (computing + reading) / took;
  }

  RunVerdict find_bottleneck() const {
    const DeviceRecord hungriest = std::ranges::max(active_, {}, starving);
    const auto [busiest, idlest] = std::ranges::minmax(active_, {}, waiting);
    const double common = active_.size() > 1 ? waiting(busiest) : 0;  // all waited this long
    const double uneven = waiting(idlest) - waiting(busiest);
    if (starving(hungriest) >= std::max(kNotable, common)) {
      return {"input", name(hungriest),
              fmt::format("{} waited for input {} of the time", name(hungriest),
                          percent(starving(hungriest))),
              "make the data quicker to read: decode it once into an uncompressed .npy file on a "
              "local disk"};
    }
    if (const Division& division = report_.division;
        1 - division.divided_fraction() > 2 * kNotable) {
      const WholeOperator costliest = division.costliest(1).front();
      return {"undivided_work", "",
              fmt::format("every device did {} of the products on the whole batch",
                          percent(1 - division.divided_fraction())),
              fmt::format("see why {} runs whole{}{}, or use one device", costliest.name,
                          costliest.source.empty() ? "" : " at ", costliest.source)};
    }
    // The fewer the micro-batches, the less it matters whether the stages are even.
    if (bubble() >= std::max(kNotable, uneven * (1 - bubble())) &&
        common < bubble() + 2 * kNotable && waiting(idlest) >= kNotable) {
      return {
          "pipeline_bubble", "",
          fmt::format("{} waited {} of the time, as the {} stages filled and drained", name(idlest),
                      percent(waiting(idlest)), report_.layout.stages),
          fmt::format("raise --micro-batches from {}, and --batch-size with it", micro_batches())};
    }
    if (uneven >= std::max(kNotable, common)) {
      return {"slow_device", name(busiest),
              fmt::format("{} holds the others up: {} waited {} of the time", name(busiest),
                          name(idlest), percent(waiting(idlest))),
              report_.layout.is_pinned
                  ? "leave out --shares and --place, so that the work follows each device's speed"
                  : fmt::format("see what else runs on {}, or leave it out", name(busiest))};
    }
    if (common >= kNotable) return common_wait(common, busiest.usage.wait_seconds);
    if (active_.size() < report_.devices.size()) {
      const int64_t paying = report_.layout.paying_batch_size;
      return {report_.layout.is_pinned ? "compute" : "small_batch", "",
              fmt::format("{} of the {} devices had no work",
                          report_.devices.size() - active_.size(), report_.devices.size()),
              report_.layout.is_pinned
                  ? "leave out --shares and --place, so that every device can be used"
                  : "raise --batch-size" + (paying > 0 ? " to " + format_count(paying) : "")};
    }
    return {"compute", "",
            fmt::format("computing took {} of the time or more on each device",
                        percent(1 - waiting(idlest) - starving(hungriest))),
            "add devices, or faster ones"};
  }

  RunVerdict common_wait(double part, double seconds) const {
    const std::string all_waited =
        fmt::format("every device waited {} of the time or more", percent(part));
    const double steps = samples() / static_cast<double>(report_.batch_size);
    const auto bytes =
        static_cast<double>(std::ranges::max(active_, {}, [](const DeviceRecord& device) {
                              return device.usage.weight_bytes;
                            }).usage.weight_bytes);
    const double rate = report_.link_bytes_per_second;
    const bool is_traffic = is_pipeline() || (rate > 0 && steps * bytes / rate > seconds / 4);
    if (is_traffic && seconds / steps > 1e-3) {
      return {"link", "",
              fmt::format("{}, on links that sum {} a second", all_waited,
                          format_bytes(std::llround(rate))),
              "raise --batch-size, so that there is more work for each transfer; `abreast doctor` "
              "times each link"};
    }
    if (seconds / part / steps < 0.02) {
      return {"small_batch", "",
              fmt::format("{}: a step of {} is too short to repay keeping them in step", all_waited,
                          format_count(report_.batch_size, "sample")),
              "raise --batch-size"};
    }
    return {"slow_device", "",
            all_waited + ", each in turn for another, as when they share a processor",
            "give each device cores of its own, and see what else runs there"};
  }

  const RunReport& report_;
  std::vector<DeviceRecord> active_;
};

}  // namespace

std::optional<RunVerdict> judge_run(const RunReport& report) {
  return Judge(report).run();
}

void measure_against(RunReport& report, const RunReport& baseline) {
  const auto works = [](const DeviceRecord& device) { return device.usage.samples > 0; };
  if (std::ranges::count_if(baseline.devices, works) != 1 ||
      baseline.batch_size != report.batch_size || baseline.samples_per_second <= 0) {
    throw bad_input("--baseline must be a run on one device, with the same batch of {}",
                    report.batch_size);
  }
  if (!report.verdict) throw bad_input("this run has taken no step to compare");
  report.verdict->speed_up = report.samples_per_second / baseline.samples_per_second;
  report.verdict->is_measured = true;
}

std::string describe_bottleneck(const RunVerdict& verdict) {
  static const std::map<std::string, std::string> kWords{
      {"compute", "the devices' own speed"},
      {"input", "input"},
      {"link", "a link"},
      {"pipeline_bubble", "the pipeline's bubble"},
      {"slow_device", "a slow device"},
      {"small_batch", "a small batch"},
      {"undivided_work", "work that is not divided"}};
  return kWords.at(verdict.bottleneck);
}

std::string describe_speed_up(const RunVerdict& verdict) {
  if (!verdict.speed_up) return "no single device can hold this model";
  return fmt::format("{:.2f} times the speed of the best single device ({})", *verdict.speed_up,
                     verdict.is_measured ? "measured" : "estimated");
}

}  // namespace abreast::engine
