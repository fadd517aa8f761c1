#include "agent/cluster/selection.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/shape.h"
#include "base/text.h"
#include "core/hardware/nccl_settings.h"

namespace abreast::engine {
namespace {

void check_device(const Device& device, const Host& host, const GpuSurvey& survey) {
  if (!device.is_gpu()) {
    if (std::ranges::includes(host.allowed_cores, device.cores)) return;
    throw bad_input("{} is not available: this process may use the cores {}", device.name(),
                    format_cores(host.allowed_cores));
  }
  if (device.gpu >= std::ssize(survey.gpus)) {
    throw bad_input("{} is not available: {}", device.name(),
                    survey.gpus.empty()
                        ? survey.problem
                        : "CUDA shows only " + format_count(std::ssize(survey.gpus), "GPU"));
  }
}

// NVIDIA's builds of NCCL have had no code for older cards since 2.28.
constexpr int kLeastCapabilityForNccl = 60;

// GPUs that are near the same cores divide them, so that their workers do not compete. The threads
// of one physical core would, so they stay together while there are enough cores.
void pin_gpu_workers(std::vector<Device>& devices, const Host& host, const GpuSurvey& survey) {
  std::map<std::vector<int>, std::vector<Device*>> neighbours;
  for (Device& device : devices) {
    if (!device.is_gpu()) continue;
    neighbours[host.cores_near(survey.gpus[device.gpu].pci_address)].push_back(&device);
  }
  for (const auto& [cores, group] : neighbours) {
    std::vector<std::vector<int>> units = host.siblings_among(cores);
    if (units.size() < group.size()) units.assign(group.size(), cores);
    for (int64_t i = 0; i < std::ssize(group); ++i) {
      const Range part = even_part(std::ssize(units), std::ssize(group), i);
      std::vector<int>& own = group[i]->cores = {};
      for (int64_t unit = part.begin; unit < part.end; ++unit)
        own.insert(own.end(), units[unit].begin(), units[unit].end());
      std::ranges::sort(own);
    }
  }
}

}  // namespace

DeviceSelection select_devices(const DeviceRequest& request, const Host& host,
                               const std::function<GpuSurvey()>& survey) {
  const bool by_default = request.named.empty();
  const auto sign = by_default && !request.gpus_hidden ? host.gpu_sign() : Host::GpuSign::none;
  const bool needs_survey = sign != Host::GpuSign::none ||
                            std::ranges::any_of(request.named, &Device::is_gpu) ||
                            (request.lists_gpus && host.gpu_sign() == Host::GpuSign::exposed);
  const GpuSurvey found = needs_survey ? survey() : GpuSurvey{};

  DeviceSelection selection{.devices = request.named, .gpus = found.gpus};
  if (by_default && !found.gpus.empty()) {
    for (int i = 0; i < std::ssize(found.gpus); ++i) selection.devices.push_back({.gpu = i});
  } else if (sign == Host::GpuSign::exposed) {
    throw bad_input("this machine has an NVIDIA GPU that cannot be used: {}", found.problem)
        .with_hint(kGpuRemedy);
  } else if (by_default) {
    for (const int core : host.worker_cores()) selection.devices.push_back({.cores = {core}});
    if (sign == Host::GpuSign::on_bus) {
      selection.warning =
          "an NVIDIA GPU is on the PCI bus, but no driver offers it here, so the job runs on CPU "
          "cores; install the driver, or start the container with --gpus all";
    }
  }
  for (const Device& device : selection.devices) check_device(device, host, found);
  pin_gpu_workers(selection.devices, host, found);
  return selection;
}

std::vector<std::string> visible_gpus(const Variables& variables, size_t count) {
  const auto given = variables.find("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> names;
  if (given != variables.end()) names = split(given->second, ',');
  while (names.size() < count) names.push_back(std::to_string(names.size()));
  names.resize(count);  // CUDA stops at the first that it does not know
  return names;
}

std::string own_gpu_first(std::vector<std::string> visible, int own) {
  std::rotate(visible.begin(), visible.begin() + own, visible.begin() + own + 1);
  return fmt::format("CUDA_VISIBLE_DEVICES={}", fmt::join(visible, ","));
}

NodeResources node_resources(const DeviceRequest& request, const DeviceSelection& selection,
                             const Host& host, const std::vector<int64_t>& memory_limits,
                             const Variables& variables) {
  NodeResources resources{.host_name = host_name(),
                          .kernel = host.boot_id(),
                          .sandbox = host.sandbox(),
                          .address = "127.0.0.1",
                          .most = selection.devices.size(),
                          .is_named = !request.named.empty(),
                          .has_small_shared_memory = host.has_small_shared_memory(),
                          .warning = selection.warning};
  std::vector<Device> devices = selection.devices;
  // Containers with a quota each may all see the same cores, and must not all take the first.
  if (!resources.is_named && !devices.front().is_gpu() && memory_limits.size() <= 1) {
    devices.clear();
    for (const int core : host.physical_cores()) devices.push_back({.cores = {core}});
  }
  for (const Device& device : devices) {
    AvailableDevice offered{.device = device};
    if (!memory_limits.empty()) {
      offered.memory_limit =
          memory_limits.at(memory_limits.size() == 1 ? 0 : resources.devices.size());
    }
    if (device.is_gpu()) {
      const Gpu& gpu = selection.gpus[device.gpu];
      offered.uuid = gpu.uuid;
      offered.has_nccl = gpu.capability >= kLeastCapabilityForNccl;
      resources.has_translating_iommu |= host.translates_for(gpu.pci_address);
    } else if (!resources.is_named) {
      offered.physical_core = host.first_sibling(device.cores.front());
    }
    resources.devices.push_back(offered);
  }
  for (int index = 0; index < std::ssize(selection.gpus); ++index) {
    resources.shown_gpus.push_back({.device = {.gpu = index}, .uuid = selection.gpus[index].uuid});
  }
  for (const auto& [name, value] : nccl_settings(variables, host.root)) {
    if (!name.starts_with("NCCL_DEBUG"))
      resources.nccl_settings.push_back(fmt::format("{}={}", name, value));
  }
  return resources;
}

}  // namespace abreast::engine
