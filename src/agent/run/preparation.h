#pragma once

#include <string>
#include <vector>

#include "agent/run/options.h"
#include "agent/supervisor/agent.h"
#include "core/job/messages.h"
#include "core/report/console.h"

namespace abreast::engine {

// What the API needs from the program around it.
struct Environment {
  std::vector<std::string> worker_command;
  Console& console;
  Variables variables = environment_variables();
  // Runs the user's callbacks, on a thread of its own, while the workers wait.
  std::function<CallbackReply(const CallbackRequest&)> callback_handler;
  int callback_file = -1;  // for the weights that go with them
  // Hears whether this task is the chief, at the start and after each change.
  std::function<void(bool is_chief)> on_role = [](bool) {};
};

// One task's part of a job, with its files open and its devices found. All has been checked that
// can be without reading the model's layers or meeting the other tasks.
struct PreparedJob {
  Options options;
  std::optional<int64_t> last_step;  // of training, if the data is in files
  NodeContext node;
  Facts run;
  std::vector<Path> input_paths;
  std::vector<std::string> columns;  // the names of a table's inputs, if they are known
  std::string instructions;          // for starting the other hosts, if they need any

  // It lacks its files and its attempt, which are added each time that the workers start.
  const Job& job() const { return options.job; }
  // Throws if `path` is one of the job's inputs, under any name.
  void refuse_to_replace_input(const Path& path) const;
};

PreparedJob prepare(Task task, Options options, Cluster cluster, const Environment& environment);

}  // namespace abreast::engine
