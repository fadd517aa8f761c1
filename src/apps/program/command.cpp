#include <abreast/command.h>

#include <cstdlib>

#include "agent/run/option_values.h"
#include "apps/cli/perform.h"
#include "apps/program/launching.h"
#include "base/overloaded.h"
#include "core/checkpoint/safetensors.h"
#include "train/loops/program_worker.h"

namespace abreast {

using namespace engine;

namespace {

constexpr const char* kBriefingVariable = "ABREAST_BRIEFING";

std::string one_of(const std::string& choices, std::string_view text) {
  const std::vector<std::string> all = split(choices, '|');
  const bool is_open = all.size() == 1 || lowercase(choices) != choices;
  if (is_open || std::ranges::count(all, text) > 0) return values::name(text);
  throw bad_input("expected {}, not '{}'", fmt::join(all, " or "), text);
}

Option option_for(const Flag& flag) {
  Option option{flag.name, flag.value_name, {}, flag.help};
  const Overloaded shown{
      [](bool*) { return std::string(); }, [](std::vector<std::string>*) { return std::string(); },
      [](auto* value) {
        return *value == std::remove_pointer_t<decltype(value)>() ? std::string()
                                                                  : fmt::format("{}", *value);
      }};
  if (const std::string usual = std::visit(shown, flag.target); !usual.empty())
    option.help += fmt::format(" (default: {})", usual);
  const bool takes_rest =
      option.is_positional() && std::holds_alternative<std::vector<std::string>*>(flag.target);
  if (takes_rest) option.repeats = Repeats::yes;
  option.parse = [&flag, takes_rest](Options&, std::string_view text) {
    const auto set_list = [&](std::vector<std::string>* list) {
      if (takes_rest) list->push_back(values::name(text));
      if (!takes_rest) *list = values::names(text);
    };
    std::visit(
        Overloaded{[&](bool* value) { *value = values::truth(text); },
                   [&](int64_t* value) { *value = values::count(text); },
                   [&](double* value) { *value = values::amount(text); },
                   [&](std::string* value) { *value = one_of(flag.value_name, text); }, set_list},
        flag.target);
  };
  return option;
}

// Into a file that the job then takes as its --weights.
Descriptor store_weights(const std::map<std::string, at::Tensor>& weights) {
  Descriptor descriptor = temporary_file();
  std::vector<TensorFile::Tensor> tensors;
  tensors.reserve(weights.size());
  for (const auto& [name, array] : weights) tensors.push_back({name, array.sizes().vec()});
  const TensorFile file =
      TensorFile::create(descriptor.get(), "a copy of the first weights", tensors);
  for (const TensorFile::Tensor& tensor : tensors) {
    const at::Tensor values = weights.at(tensor.name).to(at::kFloat).contiguous();
    file.write(tensor, 0, {values.const_data_ptr<float>(), static_cast<size_t>(values.numel())});
  }
  return descriptor;
}

class CommandLine {
 public:
  CommandLine(const std::string& program, const Command& command,
              std::vector<std::string> arguments)
      : command_(command),
        arguments_(std::move(arguments)),
        syntax_{fmt::format("{} {}", program, command.name), command.purpose} {
    std::ranges::transform(command.flags, std::back_inserter(syntax_.options), option_for);
    if (command.work == Command::Work::none) return;
    for (Option& option : options_for_programs(task())) {
      // A prediction's weights are the command's affair.
      const bool is_replaced = std::ranges::count(command.flags, option.name, &Flag::name) > 0 ||
                               (option.name == "weights" && task() == Task::predict);
      if (!is_replaced) syntax_.options.push_back(std::move(option));
    }
  }

  // Sets the flags. Returns the help, if that is what was asked for.
  std::string read_flags() const {
    const Invocation invocation = parse_program_arguments(syntax_, arguments_, {});
    for (const Option& option : syntax_.options) {
      if (invocation.answer.empty() && option.is_positional() &&
          !invocation.options.job.was_given(option.name))
        throw bad_input("{} is required", option.name)
            .with_hint(fmt::format("see `{} --help`", syntax_.name));
    }
    return invocation.answer;
  }

  Preparation prepare() const try { return command_.prepare(); } catch (const BadInput& error) {
    throw bad_input("{}", error.what()).with_hint(error.hint());
  }

  // The files that it names live as long as this does.
  Invocation prepare_job() {
    if (std::string help = read_flags(); !help.empty()) return {.answer = std::move(help)};
    const Preparation prepared = prepare();
    for (Option& option : std::span(syntax_.options).first(command_.flags.size()))
      option.parse = [](Options&, std::string_view) {};
    Invocation invocation =
        parse_program_arguments(syntax_, arguments_, read_options(prepared.options, task()));
    invocation.task = task();
    Options& options = invocation.options;
    options.user.facts = prepared.facts;
    if (!prepared.weights.empty()) {
      if (!options.weights.empty())
        throw bad_input("--weights does not go with this command's own weights");
      weights_ = store_weights(prepared.weights);
      options.weights = descriptor_path(weights_.get());
      options.user.has_weights = true;
    }
    briefing_ = anonymous_file("abreast-briefing");
    write_at(briefing_.get(), 0, prepared.briefing, "the briefing");
    setenv(kBriefingVariable, shared_path(briefing_.get()).c_str(), /*overwrite=*/1);
    return invocation;
  }

 private:
  Task task() const {
    return command_.work == Command::Work::training ? Task::train : Task::predict;
  }

  const Command& command_;
  std::vector<std::string> arguments_;
  ProgramSyntax syntax_;
  Descriptor weights_;
  Descriptor briefing_;
};

std::string overview(const std::string& program, const std::vector<Command>& commands,
                     const std::string& word) {
  if (word == "--version") return fmt::format("{} {}\n", program, ABREAST_VERSION);
  if (word != "--help" && word != "-h") {
    throw(word.empty() ? bad_input("a command is required")
                       : bad_input("'{}' is not a command", word))
        .with_hint(fmt::format("see `{} --help`", program));
  }
  std::string text = fmt::format("Usage: {} COMMAND [OPTIONS]\n\nCommands:\n", program);
  for (const Command& command : commands)
    text += fmt::format("  {:<11} {}\n", command.name, command.purpose);
  return text + fmt::format("\n`{} COMMAND --help` lists a command's options.\n", program);
}

}  // namespace

int run_command(int argc, char** argv, const std::vector<Command>& commands) {
  const std::string program = Path(argv[0]).filename();
  const std::string word = argc > 1 ? argv[1] : "";
  const auto command = std::ranges::find(commands, word, &Command::name);
  if (command == commands.end())
    return exit_status([&](Console&) { return overview(program, commands, word); });

  CommandLine line(program, *command, {argv + 2, argv + argc});
  if (command->work == Command::Work::none) {
    return exit_status([&](Console&) {
      std::string help = line.read_flags();
      if (help.empty()) line.prepare();
      return help;
    });
  }
  if (ProgramWorker::join() == nullptr)
    supervise_program(own_command(), [&] { return line.prepare_job(); });
  line.read_flags();
  abreast::Trainer trainer;
  command->run(trainer, read_text(std::getenv(kBriefingVariable)).value());
  return 0;
}

}  // namespace abreast
