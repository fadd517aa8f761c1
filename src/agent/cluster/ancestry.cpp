#include "agent/cluster/ancestry.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "base/file.h"
#include "base/text.h"

namespace abreast::engine {

Ancestry Ancestry::current() {
  Ancestry found;
  for (int id = getpid(); id > 0;) {
    const auto read = [&](const char* file) {
      return read_text(fmt::format("/proc/{}/{}", id, file)).value_or("");
    };
    // After the program's name come its state, its parent and its group; see proc(5).
    const std::string status = read("stat");
    const std::vector<std::string> fields = split(trim(status.substr(status.rfind(')') + 1)), ' ');
    if (fields.size() < 3) break;
    found.processes.push_back(
        {id, parse_number<int>(fields[2]).value_or(0), split(read("cmdline"), '\0')});
    id = parse_number<int>(fields[1]).value_or(0);
  }
  return found;
}

std::vector<std::string> Ancestry::command_of(const std::vector<std::string_view>& programs) const {
  for (const Process& process : processes) {
    if (std::ranges::count(programs, Path(process.command.front()).filename().string()) > 0)
      return process.command;
  }
  return {};
}

bool Ancestry::is_part_of(int process) const {
  const auto found = std::ranges::find(processes, process, &Process::id);
  return found != processes.end() && found->group == processes.front().group;
}

}  // namespace abreast::engine
