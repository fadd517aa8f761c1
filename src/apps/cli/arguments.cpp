#include "apps/cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <sstream>

#include "agent/ranks/rank_layout.h"
#include "base/text.h"
#include "core/data/input_text.h"

namespace abreast::engine {
namespace {

struct Command {
  std::string_view name;
  Task task;
  std::string_view purpose;
};

constexpr std::array kCommands{
    Command{"train", Task::train, "Train a model on all devices"},
    Command{"evaluate", Task::evaluate, "Measure a model's loss and metrics"},
    Command{"predict", Task::predict, "Write a model's outputs to a .npy file"},
    Command{"plan", Task::plan, "Measure the devices, and explain how the model would be trained"},
};

constexpr const char* kRunPurpose =
    "Run your program on these devices, or as torchrun would: abreast run [OPTIONS] -- PROGRAM "
    "[ARGS]";

constexpr const char* kDoctorPurpose =
    "Examine this host and its links, or manifests and logs: abreast doctor [FILE...]";
constexpr const char* kReportPurpose = "Show how a run stands or went: abreast report DIR";
constexpr const char* kCompletionPurpose =
    "Print completion for bash and zsh: source <(abreast completion)";

constexpr const char* kCompletionScript =
#include "apps/cli/completion.inc"
    ;

std::string overview() {
  std::string text = "Usage: abreast COMMAND MODEL [OPTIONS]\n\nCommands:\n";
  for (const Command& command : kCommands) {
    text += fmt::format("  {:<10} {}\n", command.name, command.purpose);
  }
  for (const auto& [name, purpose] : {std::pair("run", kRunPurpose),
                                      {"doctor", kDoctorPurpose},
                                      {"report", kReportPurpose},
                                      {"completion", kCompletionPurpose}}) {
    text += fmt::format("  {:<10} {}\n", name, purpose);
  }
  return text + "\n`abreast COMMAND --help` lists a command's options.\n";
}

// A file of `name = value` lines, which is a small part of TOML. The command line wins over it.
void read_config(const std::string& path, const std::vector<Option>& known, const CLI::App& app,
                 Options& options) {
  std::vector<std::string> seen;
  int number = 0;
  for (const std::string& given : InputText(path).lines()) {
    const std::string line(trim(given));
    ++number;
    if (line.empty() || line.starts_with('#')) continue;
    try {
      std::istringstream stream(line);
      const std::vector<CLI::ConfigItem> items = CLI::ConfigTOML().from_config(stream);
      if (items.size() != 1 || line.find('=') == std::string::npos) {
        throw bad_input("expected name = value, not '{}'", line.substr(0, 60));
      }
      std::string name = lowercase(items.front().fullname());
      std::ranges::replace(name, '_', '-');
      const auto option =
          std::ranges::find(known, name, [](const Option& each) { return lowercase(each.name); });
      if (option == known.end()) throw bad_input("this command has no option '{}'", name);
      const bool repeats = option->repeats != Repeats::no;
      if (!repeats && std::ranges::count(seen, name) > 0) throw bad_input("{} is set twice", name);
      seen.push_back(name);
      if (option->repeats == Repeats::yes && app.count(option->spelling()) > 0) continue;
      const std::vector<std::string>& values = items.front().inputs;
      for (const std::string& value :
           repeats ? values : std::vector{fmt::format("{}", fmt::join(values, ","))}) {
        option->set(options, value);
      }
    } catch (const Error& error) {
      throw bad_input("{}, line {}: {}", path, number, error.what()).with_hint(error.hint());
    }
  }
}

// Sets the known options, and whatever else the app has been given. Returns false after --help.
bool parse(CLI::App& app, const std::vector<Option>& known, std::span<const std::string> arguments,
           Options& options) {
  app.get_formatter()->column_width(36);
  for (const Option& option : known) {
    const std::string flag = option.spelling();
    if (option.is_positional()) {
      app.add_option(flag)
          ->description(option.help)
          ->expected(1, option.repeats == Repeats::no ? 1 : -1)
          ->allow_extra_args(option.repeats != Repeats::no);
    } else if (option.value_name.empty()) {
      app.add_flag(flag)->description(option.help);
    } else {
      app.add_option(flag)
          ->description(option.help)
          ->type_name(std::string(option.value_name))
          ->multi_option_policy(option.repeats != Repeats::no ? CLI::MultiOptionPolicy::TakeAll
                                                              : CLI::MultiOptionPolicy::Throw);
    }
  }
  std::string config;
  if (!known.empty())
    app.add_option("--config", config, "Options as `name = value` lines")->type_name("FILE");
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    return false;
  } catch (const CLI::ExtrasError& error) {
    throw bad_input("{}", error.what())
        .with_hint(fmt::format("put quotes round a glob, or see `{} --help`", app.get_name()));
  } catch (const CLI::ParseError& error) {
    throw bad_input("{}", error.what()).with_hint(fmt::format("see `{} --help`", app.get_name()));
  }
  if (!known.empty() && app.count("--config") > 0) read_config(config, known, app, options);
  for (const Option& option : known) {
    for (const std::string& value : app.get_option(option.spelling())->results()) {
      option.set(options, value);
    }
  }
  return true;
}

Invocation parse_command(const Command& command, std::span<const std::string> arguments) {
  Invocation invocation{.task = command.task};
  CLI::App app(std::string(command.purpose), fmt::format("abreast {}", command.name));
  app.add_option("MODEL", invocation.options.model,
                 "A .keras or .h5 file, or JSON from model.to_json()")
      ->type_name("");
  if (command.task == Task::evaluate || command.task == Task::plan)
    app.add_flag("--json", invocation.json, "Print the result as one JSON object");
  if (!parse(app, options_for(command.task), arguments, invocation.options))
    invocation.answer = app.help();
  return invocation;
}

Invocation parse_doctor(std::span<const std::string> arguments) {
  Invocation invocation{.task = Task::test_links};
  CLI::App app(kDoctorPurpose, "abreast doctor");
  CLI::Option* files = app.add_option("FILE", invocation.files,
                                      "Manifests, logs or tools' output; - is standard input")
                           ->type_name("");
  CLI::Option* json =
      app.add_flag("--json", invocation.json, "Print the result as one JSON object");
  app.add_flag("--fix", invocation.prints_patch, "Print a patch for what is certain")
      ->needs(files)
      ->excludes(json);
  if (!parse(app, options_for(Task::test_links), arguments, invocation.options))
    return {.answer = app.help()};
  return invocation;
}

Invocation parse_report(std::span<const std::string> arguments) {
  Invocation invocation;
  CLI::App app(kReportPurpose, "abreast report");
  app.add_option("DIR", invocation.run_folder, "The --out of a training run")->type_name("");
  app.add_option("--baseline", invocation.baseline,
                 "The same job's run on one device, to measure the speed-up against")
      ->type_name("DIR");
  app.add_flag("--json", invocation.json, "Print the report as JSON");
  if (!parse(app, {}, arguments, invocation.options)) return {.answer = app.help()};
  if (invocation.run_folder.empty()) throw bad_input("a run's folder is required");
  return invocation;
}

Invocation parse_completion(std::span<const std::string> arguments) {
  Options none;
  CLI::App app(kCompletionPurpose, "abreast completion");
  return {.answer = parse(app, {}, arguments, none) ? kCompletionScript : app.help()};
}

Invocation parse_run(std::span<const std::string> arguments) {
  const auto dashes = std::ranges::find(arguments, "--");
  Invocation invocation;
  std::vector<Option> known = options_for_run();
  for (Option& option : known) {
    option.parse = [&invocation, name = option.name, check = option.parse](Options& options,
                                                                           std::string_view text) {
      check(options, text);
      invocation.written.emplace_back(name, text);
    };
  }
  std::ranges::move(torchrun_options(), std::back_inserter(known));
  // torchrun takes --nproc_per_node too.
  std::vector<std::string> own(arguments.begin(), dashes);
  for (std::string& word : own) {
    if (word.starts_with("--")) std::replace(word.begin(), std::ranges::find(word, '='), '_', '-');
  }
  const bool has_program = arguments.end() - dashes > 1;
  if (!has_program &&
      std::ranges::count(arguments, "--help") + std::ranges::count(arguments, "-h") == 0) {
    throw bad_input("a program is required, after --")
        .with_hint("such as: abreast run --devices gpu:0,gpu:1 -- python train.py");
  }
  CLI::App app(kRunPurpose, "abreast run");
  if (!parse(app, known, own, invocation.options)) return {.answer = app.help()};
  invocation.program.assign(dashes + 1, arguments.end());
  return invocation;
}

}  // namespace

Invocation parse_arguments(std::span<const std::string> arguments) {
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "--help" || first == "-h") return {.answer = overview()};
  if (first == "--version") return {.answer = "abreast " ABREAST_VERSION "\n"};
  if (first == "doctor") return parse_doctor(arguments.subspan(1));
  if (first == "report") return parse_report(arguments.subspan(1));
  if (first == "completion") return parse_completion(arguments.subspan(1));
  if (first == "run") return parse_run(arguments.subspan(1));
  const auto* command = std::ranges::find(kCommands, first, &Command::name);
  if (command != kCommands.end()) return parse_command(*command, arguments.subspan(1));
  throw(first.empty() ? bad_input("a command is required")
                      : bad_input("'{}' is not a command", first))
      .with_hint("see `abreast --help`");
}

Invocation parse_program_arguments(const ProgramSyntax& syntax,
                                   std::span<const std::string> arguments, Options options) {
  Invocation invocation{.options = std::move(options)};
  CLI::App app(syntax.purpose, syntax.name);
  if (!parse(app, syntax.options, arguments, invocation.options)) invocation.answer = app.help();
  return invocation;
}

}  // namespace abreast::engine
