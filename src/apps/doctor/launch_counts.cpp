#include "apps/doctor/launch_counts.h"

#include <re2/re2.h>

#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

int64_t count_in(std::string_view text) {
  return parse_number<int64_t>(text).value_or(0);
}

// Empty if the command has no such flag.
std::string flag_value(const std::string& command, const std::string& flag) {
  std::string value;
  RE2::PartialMatch(command, RE2("(?s)" + flag + R"([=\s]+["']?([^\s"';]+))", RE2::Latin1), &value);
  return value;
}

}  // namespace

LaunchCounts read_launch_counts(const Yaml& job_spec, const Yaml& container,
                                const std::string& command) {
  LaunchCounts counts{.source = &container[container["args"].exists() ? "args" : "command"],
                      .hosts = count_in(flag_value(command, "--(?:nnodes|num[_-]machines)"))};
  if (const std::string each =
          flag_value(command, R"((?:--nproc[_-]per[_-]node|\bdeepspeed\s+--num_gpus))");
      !each.empty()) {
    counts.processes = count_in(each);
    return counts;
  }
  // Accelerate's count is of all hosts together, and their number may be in a file of its own.
  if (const std::string all = flag_value(command, R"(accelerate\s+launch.*--num[_-]processes)");
      !all.empty()) {
    counts.processes = counts.hosts > 0 ? count_in(all) / counts.hosts : 0;
    return counts;
  }
  const auto consider = [&](const Yaml& value) {
    if (!value.exists()) return;
    counts.processes = count_in(value.text);
    counts.source = &value;
  };
  consider(job_spec["nprocPerNode"]);
  consider(job_spec["elasticPolicy"]["nProcPerNode"]);
  consider(job_spec["slotsPerWorker"]);
  consider(container["numProcPerNode"]);
  for (const Yaml& variable : container["env"].children) {
    if (variable["name"].text == "PET_NPROC_PER_NODE") consider(variable["value"]);
  }
  return counts;
}

}  // namespace abreast::engine::doctor
