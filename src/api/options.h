#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/facts.h"
#include "cluster/launchers.h"
#include "data/sheet_layout.h"
#include "health/deadlines.h"
#include "worker/job.h"

namespace abreast {

// Each entry is a file, or several with commas or as a glob.
struct DataOptions {
  std::vector<std::string> x;
  std::vector<std::string> y;
  std::vector<std::string> sample_weights;
  std::string sheets;

  bool is_given() const { return !x.empty() || !sheets.empty(); }
};

// What of a job is a program's own, and so known only to its workers.
struct OwnParts {
  bool has_code = false;
  bool has_model = false;
  bool has_data = false;
  bool is_program = false;  // the whole program runs in each worker, and goes on after training
  bool is_out_temporary = false;
  bool has_weights = false;  // `weights` is a file that the program made
  std::string model_name;    // in place of that of a file which the user never saw
  Facts facts;               // that a checkpoint must share with it
  Reviews reviews = Reviews::none;
  RunDetails details;
  bool forces_resume = false;  // whatever the details say
  int64_t stream = 0;          // of random numbers, unless the run has one already
};

// What a user can ask for. The defaults are here and nowhere else.
struct Options {
  std::vector<std::string> given;  // the names of the options that have been set
  OwnParts own;

  std::string model;
  std::string weights;
  std::string out;
  keras::SaveFormat save_format = keras::SaveFormat::keras;

  DataOptions data;
  DataOptions validation;
  SheetOptions sheet;
  std::optional<int64_t> channel;
  bool labels_by_file = false;
  std::string classes;
  std::vector<std::string> class_weights;
  int64_t validation_steps = 0;
  Monitoring monitoring;
  std::optional<double> validation_split;
  std::optional<int64_t> epochs;
  std::optional<int64_t> steps;
  std::optional<int64_t> batch_size;
  uint64_t seed = 0;
  bool shuffle = true;
  keras::Overrides overrides;
  std::vector<Device> devices;
  std::vector<double> shares;
  bool even_shares = false;
  std::vector<int64_t> memory_limits;
  std::vector<PlaceRule> place;
  std::optional<int64_t> micro_batches;
  std::string plan;
  std::string profile;
  std::optional<BatchNorm> batch_norm;
  std::optional<Transport> transport;
  bool overwrite = false;

  Deadlines deadlines;
  std::optional<Seconds> checkpoint_interval;
  int64_t checkpoint_steps = 0;
  int max_restarts = 10;
  bool forget_links = false;
  bool traces = false;
  std::string root = "/";
  bool tests_links = true;
  ClusterOptions cluster;
  std::optional<int> min_hosts;

  static constexpr int64_t kTrainingBatch = 32;
  static constexpr int64_t kInferenceBatch = 256;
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

// Those that make sense for a program with its own model and data.
std::vector<Option> options_for_programs(Task task = Task::train);
// Those that `abreast run` passes on.
std::vector<Option> options_for_run();

// Throws, with the nearest name, if there is no such option.
const Option& find_option(const std::vector<Option>& known, std::string_view name);

// Throws if something is missing, or two options contradict each other.
void check_options(Task task, const Options& options);

}  // namespace abreast
