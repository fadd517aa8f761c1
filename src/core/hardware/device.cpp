#include "core/hardware/device.h"

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {

std::string Device::name() const {
  return is_gpu() ? fmt::format("gpu:{}", gpu) : "cpu:" + format_cores(cores);
}

Device parse_device(std::string_view text) {
  const std::string lower = lowercase(trim(text));
  std::string_view name = lower;
  for (const std::string_view prefix : {"/", "device:"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const std::vector<std::string> parts = split(name, ':');
  const std::vector<int> numbers = parts.size() == 2 ? parse_cores(parts[1]) : std::vector<int>();
  if (parts[0] == "cpu" && !numbers.empty()) return {.cores = numbers};
  if ((parts[0] == "gpu" || parts[0] == "cuda") && numbers.size() == 1) return {.gpu = numbers[0]};
  throw bad_input("'{}' is not a device", text)
      .with_hint("name a GPU as gpu:0, a core as cpu:0, or several cores as one device as cpu:0-3");
}

std::vector<Device> parse_devices(std::string_view list) {
  std::vector<Device> devices;
  for (const std::string& name : split(list, ',')) devices.push_back(parse_device(name));
  return devices;
}

std::vector<int> parse_cores(std::string_view list) {
  constexpr int kMostCores = 1 << 16;
  std::vector<int> cores;
  for (const std::string& run : split(list, ',')) {
    const std::vector<std::string> ends = split(run, '-');
    const auto first = parse_number<int>(ends.front());
    const auto last = parse_number<int>(ends.back());
    if (ends.size() > 2 || !first || !last || *first > *last || *last >= kMostCores) return {};
    for (int core = *first; core <= *last; ++core) cores.push_back(core);
  }
  return cores;
}

std::string format_cores(const std::vector<int>& cores) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < cores.size(); first = ++last) {
    while (last + 1 < cores.size() && cores[last + 1] == cores[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(cores[first])
                                 : fmt::format("{}-{}", cores[first], cores[last]));
  }
  return fmt::format("{}", fmt::join(runs, ","));
}

}  // namespace abreast::engine
