#include "core/hardware/nccl_settings.h"

#include <pwd.h>
#include <unistd.h>

#include "base/text.h"

namespace abreast::engine {
namespace {

Path users_file(const Variables& variables) {
  if (const auto named = variables.find("NCCL_CONF_FILE");
      named != variables.end() && !named->second.empty()) {
    return absolute(Path(named->second));
  }
  const passwd* user = getpwuid(getuid());  // NCCL does not read HOME
  return Path(user != nullptr ? user->pw_dir : "/") / ".nccl.conf";
}

}  // namespace

Variables nccl_settings(const Variables& variables, const Path& root) {
  Variables settings = variables;
  for (const Path& file : {users_file(variables), Path("/etc/nccl.conf")}) {
    for (const std::string& line :
         split(read_text(root / file.relative_path()).value_or(""), '\n')) {
      if (const size_t equals = line.find('='); equals != std::string::npos)
        settings.emplace(line.substr(0, equals), line.substr(equals + 1));
    }
  }
  std::erase_if(settings, [](const auto& setting) { return !setting.first.starts_with("NCCL_"); });
  return settings;
}

}  // namespace abreast::engine
