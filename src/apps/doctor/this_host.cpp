#include "apps/doctor/this_host.h"

#include <fmt/ranges.h>
#include <poll.h>

#include "apps/doctor/nvml.h"
#include "apps/doctor/pci.h"
#include "base/background_task.h"
#include "base/error.h"
#include "base/socket.h"
#include "base/text.h"
#include "core/hardware/nccl_settings.h"

namespace abreast::engine::doctor {
namespace {

using Names = std::vector<std::string>;

// Nothing if the work is not done in time; it is then left to itself.
template <typename Work>
auto within(Seconds patience, const Work& work) {
  const auto result = std::make_shared<std::optional<decltype(work())>>();
  BackgroundTask chore([=](const BackgroundTask::Tick&) { *result = work(); });
  pollfd done{.fd = chore.descriptor(), .events = POLLIN};
  poll(&done, 1, static_cast<int>(1000 * patience.count()));
  return chore.is_done() ? *result : std::nullopt;
}

class Examiner {
 public:
  Examiner(const Host& host, const Variables& variables, Seconds patience, Findings& findings)
      : host_(host), variables_(variables), patience_(patience), findings_(findings) {}

  void gpus() {
    const std::optional<Driver> driver = within(patience_, &ask_driver);
    if (!driver) {
      findings_.add("driver-stuck",
                    {.text = "NVML gave no answer within " + format_seconds(patience_.count())});
    } else if (driver->problem.empty()) {
      show_cards(*driver);
    } else if (host_.gpu_sign() != Host::GpuSign::none) {
      findings_.add("no-driver", {}, driver->problem);
    } else {
      show("no NVIDIA card or driver: " + driver->problem);
    }
  }

  void limits() {
    const size_t usable = host_.worker_cores().size();
    const size_t physical = host_.physical_cores().size();
    if (usable < physical)
      findings_.add("cpu-quota", {}, format_count(static_cast<int64_t>(usable), "core"), physical);
    try {
      show(fmt::format("{} to work on, and {} of memory free within any cgroup's limit",
                       format_count(static_cast<int64_t>(usable), "core"),
                       format_bytes(host_.available_memory())));
    } catch (const Error& error) {
      findings_.add("unknown", {.text = error.what()}, "how much memory is free",
                    "run it where /proc is mounted");
    }
    shared_memory();
    locked_memory();
  }

  void network() {
    Names interfaces;
    std::error_code unreadable;
    for (const auto& entry :
         std::filesystem::directory_iterator(host_.root / "sys/class/net", unreadable))
      interfaces.push_back(entry.path().filename());
    std::ranges::sort(interfaces);
    interfaces.empty() ? unknown("the network's interfaces", "run it where /sys is mounted")
                       : show("the interfaces are " + list_some(interfaces, 16));
    for (const char* name : {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}) {
      if (variables_.contains(name) && !interfaces.empty()) check_interface(name, interfaces);
    }
    const std::string name = read_word(host_.root / "proc/sys/kernel/hostname");
    const Names addresses = addresses_of(name);
    if (addresses.empty()) {
      unknown("what this host's name resolves to",
              "give it an entry in /etc/hosts or DNS, if other hosts are to reach it by name");
    } else if (std::ranges::all_of(addresses, is_loopback)) {
      findings_.add("own-name-is-loopback", {.text = name}, list_some(addresses));
    } else {
      show(fmt::format("{} resolves to {}", name, list_some(addresses)));
    }
  }

  void launcher(const ClusterOptions& options) {
    Names settings;
    for (const auto& [name, value] : variables_) {
      if (name.starts_with("NCCL_") || name == "CUDA_VISIBLE_DEVICES")
        settings.push_back(fmt::format("{}={}", name, value));
    }
    show(settings.empty() ? "neither CUDA_VISIBLE_DEVICES nor any NCCL_ variable is set"
                          : list_some(settings, 32));
    try {
      const Cluster cluster = read_cluster(options, variables_);
      if (!cluster.bystander.empty()) show(cluster.bystander);
      if (!cluster.warning.empty()) show(cluster.warning);
      show(cluster.launcher.empty() ? "no launcher, so a job has this host alone"
                                    : fmt::format("by {}, this is task {} of {}", cluster.launcher,
                                                  cluster.rank, cluster.size));
    } catch (const Error& error) {
      findings_.add("launcher-invalid", {}, error.what(),
                    error.hint().empty() ? "correct the launcher's variables" : error.hint());
    }
  }

 private:
  void show(const std::string& fact) { findings_.add("shows", {}, fact); }
  void unknown(const char* what, const char* fix) { findings_.add("unknown", {}, what, fix); }
  Evidence variable(const std::string& name) const {
    return {.text = name + '=' + variables_.at(name)};
  }

  void show_cards(const Driver& driver) {
    show("NVIDIA's driver is " + driver.version);
    for (size_t index = 0; index < driver.cards.size(); ++index) {
      const Card& card = driver.cards[index];
      show(fmt::format("gpu:{} is a {} of {}, with compute capability {}", index, card.name,
                       card.memory_bytes ? format_bytes(*card.memory_bytes) : "unknown memory",
                       card.capability));
      if (!card.users) unknown("who else uses the GPUs", "see nvidia-smi on the host");
      if (!card.users || card.users->empty()) continue;
      int64_t bytes = 0;
      Names processes;
      for (const auto& [process, held] : *card.users) {
        bytes += held;
        processes.push_back(std::to_string(process));
      }
      findings_.add("gpu-in-use", {.text = "processes " + list_some(processes)}, index,
                    format_bytes(bytes));
    }
    if (!variables_.contains("CUDA_VISIBLE_DEVICES")) return;
    // CUDA stops at the first that it does not know.
    size_t visible = 0;
    for (const std::string& item : split(variables_.at("CUDA_VISIBLE_DEVICES"), ',')) {
      const bool is_named =
          item.starts_with("MIG-") ||
          (item.size() > 4 && std::ranges::any_of(driver.cards, [&](const Card& card) {
             return card.uuid.starts_with(item);
           }));
      if (!is_named && parse_number<size_t>(item).value_or(SIZE_MAX) >= driver.cards.size()) break;
      ++visible;
    }
    if (visible < driver.cards.size())
      findings_.add("gpus-hidden", variable("CUDA_VISIBLE_DEVICES"), visible, driver.cards.size());
  }

  void shared_memory() {
    std::optional<int64_t> bytes;
    std::error_code unreadable;
    if (const auto room = space(host_.root / "dev/shm", unreadable); !unreadable)
      bytes = static_cast<int64_t>(room.capacity);
    for (const std::string& mount : split(read_word(host_.root / "proc/mounts"), '\n')) {
      const size_t size = mount.find("size=");
      if (mount.find(" /dev/shm ") == std::string::npos || size == std::string::npos) continue;
      bytes = parse_bytes(mount.substr(size + 5, mount.find_first_of(", ", size) - size - 5));
    }
    if (!bytes) {
      unknown("the size of /dev/shm", "see `df /dev/shm`");
    } else if (*bytes < 1 << 30) {
      findings_.add("shared-memory-small", {}, format_bytes(*bytes));
    } else {
      show("/dev/shm has " + format_bytes(*bytes));
    }
  }

  void locked_memory() {
    constexpr std::string_view kKey = "Max locked memory";
    const std::string limits = read_word(host_.root / "proc/self/limits");
    const size_t place = limits.find(kKey);
    if (place == std::string::npos) {
      unknown("the limit on locked memory", "see `ulimit -l`");
      return;
    }
    const std::optional<int64_t> bytes =
        parse_number<int64_t>(split(trim(limits.substr(place + kKey.size())), ' ').front());
    std::error_code absent;
    const Path infiniband = host_.root / "sys/class/infiniband";
    if (bytes && exists(infiniband, absent) && !is_empty(infiniband, absent)) {
      findings_.add("locked-memory-limit", {}, format_bytes(*bytes));
    } else {
      show("a process may lock " + (bytes ? format_bytes(*bytes) + " of" : "any") + " memory");
    }
  }

  // NCCL's names are prefixes, unless they begin with '='.
  void check_interface(const std::string& name, const Names& interfaces) {
    const std::string& value = variables_.at(name);
    const Names listed =
        split(value.substr(std::min(value.find_first_not_of("^="), value.size())), ',');
    const bool is_exact = name.starts_with("GLOO") || value.find('=') != std::string::npos;
    const auto is_listed = [&](const std::string& interface) {
      return std::ranges::any_of(listed, [&](const std::string& item) {
        return is_exact ? interface == item : interface.starts_with(item);
      });
    };
    if (value.starts_with('^') && !is_listed("lo"))
      findings_.add("interface-lets-loopback-in", variable(name));
    if (!value.starts_with('^') && std::ranges::none_of(interfaces, is_listed))
      findings_.add("interface-absent", variable(name), name, list_some(interfaces));
  }

  // Under another root only its own /etc/hosts can say.
  Names addresses_of(const std::string& name) const {
    Names addresses;
    for (std::string line : split(read_word(host_.root / "etc/hosts"), '\n')) {
      std::ranges::replace(line, '\t', ' ');
      const Names words = split(line.substr(0, line.find('#')), ' ');
      if (!name.empty() && std::count(words.begin() + 1, words.end(), name) > 0)
        addresses.push_back(words.front());
    }
    if (!addresses.empty() || host_.root != "/") return addresses;
    return within(patience_, [name] { return resolve(name); }).value_or(Names());
  }

  const Host& host_;
  const Variables& variables_;
  Seconds patience_;
  Findings& findings_;
};

}  // namespace

void examine_host(const Host& host, const ClusterOptions& cluster, const Variables& variables,
                  Seconds patience, Findings& findings) {
  Variables settings = variables;
  settings.merge(nccl_settings(variables, host.root));
  Examiner examiner(host, settings, patience, findings);
  examiner.gpus();
  examine_pci(host, findings);
  examiner.limits();
  examiner.network();
  examiner.launcher(cluster);
}

}  // namespace abreast::engine::doctor
