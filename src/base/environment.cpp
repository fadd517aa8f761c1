#include "base/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>

namespace abreast::engine {

Variables environment_variables() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = std::min(text.find('='), text.size());
    variables.emplace(text.substr(0, equals), text.substr(std::min(equals + 1, text.size())));
  }
  return variables;
}

std::filesystem::path state_folder(const Variables& variables) {
  const auto variable = [&](const char* name) {
    return std::filesystem::path(variables.contains(name) ? variables.at(name) : "");
  };
  if (variable("XDG_STATE_HOME").is_absolute()) return variable("XDG_STATE_HOME") / "abreast";
  std::filesystem::path home = variable("HOME");
  if (const passwd* user = getpwuid(geteuid()); home.empty() && user != nullptr)
    home = user->pw_dir;
  return "/" / home / ".local/state/abreast";
}

}  // namespace abreast::engine
