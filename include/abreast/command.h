#pragma once

#include <abreast/trainer.h>

namespace abreast {

// Declares a command-line option of your program. It replaces any Abreast option of the same name.
struct Flag {
  // Points to the variable that receives the value, whose initial value is the default. A bool is a
  // switch, an integer must be at least 1, and a double must be at least 0.
  using Target = std::variant<bool*, int64_t*, double*, std::string*, std::vector<std::string>*>;

  // A name in capitals declares a required positional argument.
  std::string name;
  Target target;
  // The help shows this in place of the value, as in "FILE". A lower-case list such as "full|small"
  // also restricts the value to those choices.
  std::string value_name;
  std::string help;
};

// Holds the result of Command::prepare, which runs once on each host before any worker starts.
struct Preparation {
  // Each worker receives this string as the second argument of Command::run.
  std::string briefing;
  // These are defaults for Abreast's options. The command line overrides them.
  Arguments options;
  // These values must be the same on every host, and must match those of a checkpoint to resume it.
  std::map<std::string, std::string> facts;
  // These are the initial values of the model's weights that have the same names and shapes.
  std::map<std::string, at::Tensor> weights;
};

// Defines a subcommand, such as `train` in `program train DATA --epochs 3`.
struct Command {
  // A training command also takes the options of `abreast train`, and a prediction command those of
  // `abreast predict`, except for the options that name the model and data files.
  enum class Work { none, training, prediction };

  std::string name;
  std::string purpose;
  Work work = Work::none;
  std::vector<Flag> flags;
  // Runs once on each host before any worker starts. With Work::none, it does all the command's
  // work.
  std::function<Preparation()> prepare;
  // Runs in each worker, after the flags have been parsed again there.
  std::function<void(Trainer&, const std::string& briefing)> run;
};

// Runs the subcommand that the arguments name, and returns the exit status. Call it from main().
ABREAST_PUBLIC int run_command(int argc, char** argv, const std::vector<Command>& commands);

}  // namespace abreast
