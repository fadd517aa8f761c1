#pragma once

#include <string>
#include <vector>

#include "api/options.h"
#include "report/console.h"
#include "supervisor/follower.h"
#include "worker/messages.h"

namespace abreast {

// What the API needs from the program around it.
struct Environment {
  std::vector<std::string> worker_command;
  Console& console;
  Variables variables = environment_variables();
  // Answers the reviews that the options ask for, on a thread of its own, while the workers wait.
  std::function<Reply(const Review&)> reviewer;
  int review_file = -1;  // for the weights that go with them
};

// One task's part of a job, with its files open and its devices found. Whatever can be checked
// without reading the model's layers, or meeting the other tasks, has been.
struct PreparedJob {
  Options options;
  Job job;                           // without its roster and its files
  std::optional<int64_t> last_step;  // of training, if the data is in files
  Station station;
  Facts run;
  std::vector<Path> input_paths;
  std::vector<std::string> columns;  // the names of a table's inputs, if they are known

  // Throws if `path` is one of the job's inputs, under any name.
  void refuse_to_replace_input(const Path& path) const;
};

PreparedJob prepare(Task task, Options options, Cluster cluster, const Environment& environment);

}  // namespace abreast
