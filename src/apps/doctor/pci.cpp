#include "apps/doctor/pci.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

std::string or_unknown(const std::string& text) {
  return text.empty() ? "unknown" : text;
}

// Whether a bridge's ACS control register has source validation or redirection on. Nothing if its
// extended configuration cannot be read, as for anyone but root. PCIe Base Specification, 7.7.8.
std::optional<bool> has_acs(const Path& bridge) {
  constexpr uint32_t kFirst = 0x100;
  constexpr uint32_t kAcs = 0x0d;
  constexpr uint32_t kValidatesOrRedirects = 0b1101;
  const std::string config = read_text(bridge / "config").value_or("");
  if (config.size() < kFirst) return std::nullopt;
  const auto word = [&](size_t offset) {
    uint32_t value = 0;
    if (offset + sizeof value <= config.size()) std::memcpy(&value, &config[offset], sizeof value);
    return value;
  };
  uint32_t offset = kFirst;
  for (int hops = 0; offset >= kFirst && hops < 1000; ++hops, offset = word(offset) >> 20) {
    if ((word(offset) & 0xffff) == kAcs)
      return (word(offset + 4) >> 16 & kValidatesOrRedirects) != 0;
  }
  return false;
}

void examine_iommu(const Host& host, const Path& card, Findings& findings) {
  const std::string address = card.filename();
  const Path type = card / "iommu_group/type";
  std::error_code absent;
  if (host.translates_for(address)) {
    findings.add("iommu-translates",
                 {.text = fmt::format("{}: {}", type.string(), read_word(type))}, address);
  } else if (host.is_virtual()) {
    findings.add("unknown", {}, "the IOMMU and ACS of the machine under this virtual one",
                 "the link test shows whether transfers work");
  } else if (exists(card / "iommu_group", absent) && read_word(type).empty()) {
    findings.add("unknown", {.text = read_word(host.root / "proc/cmdline")},
                 "whether the IOMMU translates the GPUs' addresses",
                 "look for iommu=pt on the kernel's command line");
  }
}

}  // namespace

void examine_pci(const Host& host, Findings& findings) {
  std::error_code unreadable;
  if (!exists(host.root / "sys/bus/pci/devices", unreadable)) {
    findings.add("unknown", {}, "the PCIe layout, the IOMMU and ACS",
                 "run it where /sys shows the PCI bus");
  }
  const std::vector<Path> cards = host.nvidia_cards();
  std::set<Path> bridges;
  for (const Path& card : cards) {
    std::vector<std::string> above;
    for (Path up = weakly_canonical(card, unreadable).parent_path();
         exists(up / "vendor", unreadable); up = up.parent_path()) {
      bridges.insert(up);
      above.insert(above.begin(), up.filename());
    }
    const std::string node = read_word(card / "numa_node");
    const std::string lanes = read_word(card / "current_link_width");
    const std::string most = read_word(card / "max_link_width");
    findings.add(
        "shows", {},
        fmt::format("the GPU at {} is on NUMA node {}, with {} PCIe lanes, behind {}",
                    card.filename().string(), or_unknown(node == "-1" ? "" : node),
                    or_unknown(lanes), above.empty() ? "no bridge that shows" : list_some(above)));
    if (const int have = parse_number<int>(lanes).value_or(0);
        have > 0 && 2 * have < parse_number<int>(most).value_or(0)) {
      findings.add("pcie-narrow", {.text = (card / "current_link_width").string()},
                   card.filename().string(), lanes, most);
    }
    if (cards.size() > 1) examine_iommu(host, card, findings);
  }
  for (const Path& bridge : cards.size() > 1 && !host.is_virtual() ? bridges : std::set<Path>()) {
    const std::optional<bool> is_on = has_acs(bridge);
    if (!is_on)
      findings.add("unknown", {}, "whether ACS is on in the GPUs' bridges", "run it as root");
    if (is_on.value_or(false))
      findings.add("acs-on", {.text = "the bridge at " + bridge.filename().string()});
  }
}

}  // namespace abreast::engine::doctor
