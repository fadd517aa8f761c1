#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine {

// This process and those that started it. It tells what a launcher's variables leave out.
struct Ancestry {
  struct Process {
    int id = 0;
    int group = 0;
    std::vector<std::string> command;
  };

  std::vector<Process> processes;  // this one first

  static Ancestry current();

  // The command of the nearest ancestor whose program has one of these names, or empty if there is
  // none.
  std::vector<std::string> command_of(const std::vector<std::string_view>& programs) const;
  // Whether that process is this one, or runs it as a script would. A shell at a terminal gives
  // each command a group of its own.
  bool is_part_of(int process) const;
};

}  // namespace abreast::engine
