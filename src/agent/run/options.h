#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "agent/cluster/launchers.h"
#include "agent/run/parquet.h"
#include "base/facts.h"
#include "core/data/csv_layout.h"
#include "core/job/job.h"
#include "core/report/console.h"

namespace abreast::engine {

// Each entry is a file, or several with commas or as a glob.
struct DataOptions {
  std::vector<std::string> x;
  std::vector<std::string> y;
  std::vector<std::string> sample_weights;
  std::string csv_files;

  bool is_given() const { return !x.empty() || !csv_files.empty(); }
};

// The parts of a job that a program brings, and that only its workers can see.
struct UserParts {
  bool has_model = false;
  bool has_data = false;
  bool is_program = false;  // the whole program runs in each worker, and goes on after training
  bool is_out_temporary = false;
  bool has_weights = false;  // `weights` is a file that the program made
  std::string model_name;    // in place of that of a file which the user never saw
  Facts facts;               // that a checkpoint must share with it
  RunDetails details;
  bool forces_resume = false;  // whatever the details say
  int64_t stream = 0;          // of random numbers, unless the run has one already
};

// What `abreast run` takes in torchrun's words.
struct TorchrunOptions {
  std::string processes = "auto";
  std::optional<int> hosts;
  std::optional<int> host_rank;
  std::optional<std::string> address;
  std::optional<int> port;
  std::string run_id = "none";
  bool is_standalone = false;
};

// What a user can ask for. All that the workers need is parsed straight into `job`.
struct Options {
  Job job;
  UserParts user;
  std::string model;
  std::string weights;
  std::string out;
  Verbosity verbosity = Verbosity::progress;

  DataOptions data;
  DataOptions validation;
  CsvOptions csv;
  std::string python = default_python();  // that reads Parquet
  std::optional<int64_t> channel;
  bool labels_by_file = false;
  std::string classes;

  ClusterOptions cluster;
  TorchrunOptions torchrun;
  std::string root = "/";  // these two are for the doctor
  bool tests_links = true;
};

// The command line replaces what a config file gave for an option, unless it adds to that.
enum class Repeats { no, yes, and_adds_to_config };

// One option, as every front end offers it.
struct Option {
  std::string_view name;
  std::string_view value_name;  // empty for a switch, which is set with "true" or "false"
  std::vector<Task> tasks;
  std::string help;
  std::function<void(Options&, std::string_view)> parse;
  Repeats repeats = Repeats::no;

  bool is_positional() const { return name.front() >= 'A' && name.front() <= 'Z'; }
  std::string spelling() const { return (is_positional() ? "" : "--") + std::string(name); }
  // Throws an error that names the option.
  void set(Options& options, std::string_view text) const;
};

std::vector<Option> options_for(Task task);

// The options that make sense for a program with its own model and data.
std::vector<Option> options_for_programs(Task task = Task::train);
// The options that `abreast run` passes on.
std::vector<Option> options_for_run();

// Throws, with the nearest name, if there is no such option.
const Option& find_option(const std::vector<Option>& known, std::string_view name);

// Throws if something is missing, or two options contradict each other.
void check_options(Task task, const Options& options);

}  // namespace abreast::engine
