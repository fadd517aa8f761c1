#pragma once

#include <span>
#include <string>

#include "agent/run/options.h"
#include "agent/run/outer_options.h"

namespace abreast::engine {

struct Invocation {
  std::string answer;  // to --help or --version; if set, there is nothing to run
  Task task = Task::train;
  Options options;
  bool json = false;

  // Of `abreast doctor`.
  std::vector<std::string> files;
  bool prints_patch = false;
  // Of `abreast report`.
  std::string run_folder;
  std::string baseline;
  // Of `abreast run`.
  std::vector<std::string> program;
  WrittenOptions written;
};

// `arguments` do not include the program's name.
Invocation parse_arguments(std::span<const std::string> arguments);

// What a user's program takes. An option whose name is in capitals is given by its place.
struct ProgramSyntax {
  std::string name;
  std::string purpose;
  std::vector<Option> options;
};

// On top of the options that it has set itself.
Invocation parse_program_arguments(const ProgramSyntax& syntax,
                                   std::span<const std::string> arguments, Options options);

}  // namespace abreast::engine
