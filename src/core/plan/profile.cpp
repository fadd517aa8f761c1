#include "core/plan/profile.h"

namespace abreast::engine {

bool has_several_hosts(const Profile& profile) {
  return std::ranges::any_of(profile.devices, [&](const ProfiledDevice& device) {
    return device.host != profile.devices.front().host;
  });
}

std::vector<std::string> device_names(const Profile& profile) {
  const bool with_hosts = has_several_hosts(profile);
  std::vector<std::string> names;
  names.reserve(profile.devices.size());
  for (const ProfiledDevice& device : profile.devices) {
    names.push_back(with_hosts ? device.host + "/" + device.name : device.name);
  }
  return names;
}

}  // namespace abreast::engine
