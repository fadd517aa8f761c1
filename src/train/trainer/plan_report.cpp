#include "train/trainer/plan_report.h"

#include <algorithm>

#include "base/text.h"
#include "core/plan/explanation.h"
#include "core/plan/network.h"
#include "core/plan/profile_file.h"

namespace abreast::engine {
namespace {

std::vector<LinkRecord> link_records(const Profile& profile, int devices) {
  constexpr int kMostDevices = 128;
  const Network network(profile);
  std::vector<LinkRecord> links;
  for (int to = 1; to < std::min(devices, kMostDevices); ++to) {
    for (int from = 0; from < to; ++from)
      links.push_back({from, to, network.link(from, to).latency_seconds,
                       network.link(from, to).bytes_per_second});
  }
  return links;
}

}  // namespace

void add_devices(PlanReport& report, const Profile& profile, const std::string& why_idle) {
  const auto& [rewrites, runnable, names] = report.committed.stored;
  const Group used = runnable.devices();
  for (int id = 0; id < std::ssize(names); ++id) {
    const ProfiledDevice& device =
        report.committed.uses_all_cores ? profile.devices.back() : profile.devices[id];
    report.devices.push_back({.id = id,
                              .name = device.name,
                              .host = device.host,
                              .memory_limit_bytes = device.memory_bytes});
    if (!why_idle.empty() && !std::ranges::binary_search(used, id)) {
      report.events.push_back({"idle", names[id], 0, "it is idle: " + why_idle});
    }
  }
  for (const Stage& stage : runnable.stages) {
    for (const Replica& replica : stage.replicas) {
      if (replica.share > 0) continue;
      report.events.push_back(
          {"idle", names[replica.device], 0,
           fmt::format("its share of {} is 0", format_count(runnable.micro_batch_size, "sample"))});
    }
  }
}

void add_explanation(PlanReport& report, const CostModel& model, const Search& search) {
  const Profile& profile = model.profile();
  const Explanation explanation = explain(model, search);
  report.profile_json = profile_text(profile, model.graph());
  report.explanation_text = explanation_text(model, explanation);
  report.explanation_json = explanation_json(model, explanation);
  report.links = link_records(profile, static_cast<int>(report.devices.size()));
  report.layout.fits_one_device =
      explanation.speed_up > 0 || !search.best.contains(Family::one_device);
  if (explanation.speed_up > 0)
    report.layout.single_samples_per_second =
        report.predicted_samples_per_second / explanation.speed_up;
  for (const Explanation::Idle& idle : explanation.idle) {
    report.has_handicapped_device |= idle.is_handicapped;
    report.layout.paying_batch_size =
        std::max(report.layout.paying_batch_size, idle.paying_batch_size);
    report.events.push_back(
        {"idle", device_names(profile)[idle.device], 0, "it is idle: " + idle.text()});
  }
  for (const std::string& advice : explanation.advice)
    report.events.push_back({"advice", "", 0, advice});
}

}  // namespace abreast::engine
