#pragma once

#include <abreast/trainer.h>

namespace abreast {

// An option of a program's own, which replaces any of Abreast's with that name.
struct Flag {
  // A switch; a count, from 1; a number, from 0; a text; or a list. What it holds is the default.
  using Target = std::variant<bool*, int64_t*, double*, std::string*, std::vector<std::string>*>;

  std::string name;  // in capitals, it is required and is given by its place
  Target target;
  std::string value_name;  // such as "FILE"; "full|small", in lower case, allows only those
  std::string help;
};

// What a command has found out, once on each host, before any worker starts.
struct Preparation {
  std::string briefing;  // for the workers
  Arguments options;     // Abreast's, unless the command line gives them
  // What a checkpoint, and every other host, must agree on.
  std::map<std::string, std::string> facts;
  // First values for the weights that have these names and shapes.
  std::map<std::string, at::Tensor> weights;
};

// One thing that a program does, such as the `train` of `program train DATA --epochs 3`.
struct Command {
  // The last two take the options of `abreast train` or of `abreast predict`, but for their files.
  enum class Work { none, training, prediction };

  std::string name;
  std::string purpose;
  Work work = Work::none;
  std::vector<Flag> flags;
  // All that there is to do, if the command has no work for the devices.
  std::function<Preparation()> prepare;
  // In each worker, with the flags set again.
  std::function<void(Trainer&, const std::string& briefing)> run;
};

// The whole of main(), for a program with commands. Returns the exit status.
ABREAST_PUBLIC int run_command(int argc, char** argv, const std::vector<Command>& commands);

}  // namespace abreast
