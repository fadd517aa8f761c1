#include "agent/run/options.h"
#include "agent/run/option_values.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.h"
#include "core/report/report.h"

namespace abreast::engine {
namespace {

using namespace values;
using O = Options&;
using Tasks = std::vector<Task>;

void set_cadence(Options& options, Text given) {
  const Text text = trim(given);
  const bool in_steps = text.ends_with("steps") || text.ends_with("step");
  options.job.recovery.checkpoint_steps = in_steps ? count(text.substr(0, text.rfind("step"))) : 0;
  // A bare number could mean steps or seconds, so it is refused.
  const bool is_time = !in_steps && !parse_number<double>(text);
  options.job.recovery.checkpoint_interval = is_time ? duration(text) : std::nullopt;
  if (in_steps || options.job.recovery.checkpoint_interval) return;
  throw bad_input("expected steps or a time, such as 50steps, 30s or 10min, not '{}'", given);
}

// `plan` takes all of train's options, so that either word can begin the same command.
struct Commands {
  Tasks train{Task::train, Task::plan};
  Tasks plan{Task::plan};
  Tasks predict{Task::predict};
  Tasks inference{Task::evaluate, Task::predict};
  Tasks labelled{Task::train, Task::plan, Task::evaluate};
  Tasks all{Task::train, Task::plan, Task::evaluate, Task::predict};
};

std::vector<Option> data_options() {
  const auto [train, plan, predict, inference, labelled, all] = Commands();
  constexpr Repeats kEach = Repeats::yes;
  return {
      {"x", "[NAME=]FILES", all,
       "Inputs: .npy, .npz (FILE.npz:key) or IDX; once for each of the model's",
       [](O o, Text t) { o.data.x.push_back(name(t)); }, kEach},
      {"y", "[NAME=]FILES", labelled, "Labels; once for each output",
       [](O o, Text t) { o.data.y.push_back(name(t)); }, kEach},
      {"sample-weight", "[NAME=]FILES", labelled, "A weight for each sample, or each step of it",
       [](O o, Text t) { o.data.sample_weights.push_back(name(t)); }, kEach},
      {"channel", "I", all, "Read only this index of the inputs' last axis",
       [](O o, Text t) { o.channel = small_number(t); }},
      {"label-by-file", "", labelled, "Each file of --x is one class",
       [](O o, Text t) { o.labels_by_file = truth(t); }},
      {"data", "FILES", all, "CSV, TSV or Parquet, in place of --x and --y",
       [](O o, Text t) { o.data.csv_files = name(t); }},
      {"label", "COLUMN", all, "Its labels: a name, a number from 1, first or last",
       [](O o, Text t) { o.csv.label = name(t); }},
      {"skip-columns", "LIST", all, "Those that are not inputs",
       [](O o, Text t) { o.csv.skipped = names(t); }},
      {"header", "yes|no", all, "Whether it has one (default: as it looks)",
       [](O o, Text t) { o.csv.has_header = choice<bool>(t, {{"yes", true}, {"no", false}}); }},
      {"classes", "LIST|FILE", labelled, "The labels that the outputs stand for, in order",
       [](O o, Text t) { o.classes = name(t); }},
      {"class-weight", "balanced|LIST", train, "Such as 0=1,1=5",
       [](O o, Text t) { o.job.model.class_weights = names(t); }},
      {"val-x", "[NAME=]FILES", train, "Inputs to validate on after each epoch",
       [](O o, Text t) { o.validation.x.push_back(name(t)); }, kEach},
      {"val-y", "[NAME=]FILES", train, "Their labels",
       [](O o, Text t) { o.validation.y.push_back(name(t)); }, kEach},
      {"val-sample-weight", "[NAME=]FILES", train, "Their weights",
       [](O o, Text t) { o.validation.sample_weights.push_back(name(t)); }, kEach},
      {"val-data", "FILES", train, "A table to validate on",
       [](O o, Text t) { o.validation.csv_files = name(t); }},
      {"validation-split", "F", train, "Validate on this last fraction of the samples instead",
       [](O o, Text t) { o.job.data.validation_split = fraction(t); }},
  };
}

std::vector<Option> monitoring_options() {
  const Tasks train = Commands().train;
  return {
      {"validate-every", "N", train, "Also validate every N steps",
       [](O o, Text t) { o.job.training.validation_interval = count(t); }},
      {"validation-freq", "N", train, "Validate only after every Nth epoch",
       [](O o, Text t) { o.job.training.validation_epochs = count(t); }},
      {"validation-steps", "N", train, "Validate on only the first N batches",
       [](O o, Text t) { o.job.training.validation_steps = count(t); }},
      {"early-stopping", "N", train, "Stop after N validations with no gain",
       [](O o, Text t) { o.job.training.monitoring.stop_patience = count(t); }},
      {"reduce-on-plateau", "N", train, "Lower the rate after N validations with no gain",
       [](O o, Text t) { o.job.training.monitoring.plateau_patience = count(t); }},
      {"plateau-factor", "F", train, "By this factor (default: 0.1)",
       [](O o, Text t) { o.job.training.monitoring.plateau_factor = fraction(t); }},
      {"min-learning-rate", "F", train, "But no further than this",
       [](O o, Text t) { o.job.training.monitoring.least_rate = amount(t); }},
      {"keep-best", "", train, "Save the weights that scored best, not the last",
       [](O o, Text t) { o.job.training.monitoring.keeps_best = truth(t); }},
      {"monitor", "SCORE", train, "What those go by (default: val_loss, or else loss)",
       [](O o, Text t) { o.job.training.monitoring.score = name(t); }},
      {"min-delta", "F", train, "The least change that is a gain (default: as in Keras)",
       [](O o, Text t) { o.job.training.monitoring.min_delta = amount(t); }},
  };
}

std::vector<Option> training_options() {
  const auto [train, plan, predict, inference, labelled, all] = Commands();
  const auto set_out = [](O o, Text t) { o.out = name(t); };
  const auto set_batch_size = [](O o, Text t) { o.job.data.batch_size = count(t); };
  const auto batch_help = [](int64_t size) {
    return fmt::format("Samples in a step, over all devices (default: {})", size);
  };
  const auto clip = [](const char* key) {
    return [=](O o, Text t) {
      if (o.job.model.clipping && o.job.model.clipping->first != key)
        throw bad_input("only one kind of clipping can apply");
      o.job.model.clipping = {key, amount(t)};
    };
  };
  return {
      {"out", "DIR", {Task::train}, "The folder for the trained model and the report", set_out},
      {"out", "DIR", plan, "A folder to write the measurements to, as profile.json", set_out},
      {"out", "FILE.npy", predict,
       "For the predictions; also FILE.csv, or FILE.npz for several outputs", set_out},
      {"save-format", "keras|h5", train, "For Keras 3, or for tf-keras (default: keras)",
       [](O o, Text t) {
         o.job.model.save_format =
             choice<SaveFormat>(t, {{"keras", SaveFormat::keras}, {"h5", SaveFormat::h5}});
       }},
      {"weights", "FILE", all, "Take the weights that match from this file",
       [](O o, Text t) { o.weights = name(t); }},
      {"freeze", "LAYERS", train, "Do not train these; named as for --place",
       [](O o, Text t) { o.job.model.frozen.push_back(name(t)); }, Repeats::yes},
      {"epochs", "N", train, "Passes over the data (default: 1, or as many as --steps takes)",
       [](O o, Text t) { o.job.training.epochs = count(t); }},
      {"initial-epoch", "N", train, "Count this many of those as done already",
       [](O o, Text t) { o.job.training.initial_epoch = small_number(t); }},
      {"steps-per-epoch", "N", train, "Call this many steps an epoch, and not one pass",
       [](O o, Text t) { o.job.training.steps_per_epoch = count(t); }},
      {"steps", "N", train, "Stop after this many steps in all",
       [](O o, Text t) { o.job.training.steps = count(t); }},
      {"batch-size", "N", train, batch_help(DataConfig::kTrainingBatch), set_batch_size},
      {"batch-size", "N", inference, batch_help(DataConfig::kInferenceBatch), set_batch_size},
      {"seed", "N", all,
       fmt::format("Decides the shuffle, dropout and new weights (default: {})",
                   Options().job.training.seed),
       [](O o, Text t) {
         o.job.training.seed =
             number<uint64_t>(t, "a whole number of 0 or more", [](uint64_t) { return true; });
       }},
      {"no-shuffle", "", train, "Keep the samples in their order",
       [](O o, Text t) { o.job.data.shuffle = !truth(t); }},
      {"optimizer", "NAME", train, "A fresh one, such as sgd, adam or lion (default: as compiled)",
       [](O o, Text t) { o.job.model.optimizer = name(t); }},
      {"learning-rate", "F", train, "The optimizer's rate (default: as compiled)",
       [](O o, Text t) { o.job.model.learning_rate = amount(t); }},
      {"schedule", "CALL", train, "Such as 'CosineDecay(decay_steps=1000)' (default: as compiled)",
       [](O o, Text t) { o.job.model.schedule = name(trim(t)); }},
      {"clipvalue", "F", train, "Clip each element of the gradients", clip("clipvalue")},
      {"clipnorm", "F", train, "Clip the norm of each weight's gradient", clip("clipnorm")},
      {"global-clipnorm", "F", train, "Clip the norm of all of them together",
       clip("global_clipnorm")},
      {"larc", "ETA", train,
       "Scale each weight's gradient so that a step is at most ETA of its norm",
       [](O o, Text t) { o.job.model.larc = amount(t); }},
      {"show-gradient-norm", "", train, "Add it to the scores, as it is before any clipping",
       [](O o, Text t) { o.job.model.shows_gradient_norm = truth(t); }},
      {"loss", "LIST", labelled,
       "By its Keras name, for all outputs or for each (default: as compiled)",
       [](O o, Text t) { o.job.model.losses = names(t); }},
      {"loss-weights", "LIST", labelled, "One for each output (default: as compiled)",
       [](O o, Text t) { o.job.model.loss_weights = names(t); }},
      {"metrics", "LIST", labelled, "Metrics by their Keras names, or none (default: as compiled)",
       [](O o, Text t) {
         o.job.model.metrics = t == "none" ? std::vector<std::string>() : names(t);
       }},
  };
}

std::vector<Option> running_options() {
  const auto [train, plan, predict, inference, labelled, all] = Commands();
  return {
      {"devices", "LIST", all, "Such as gpu:0,gpu:1 or cpu:0-3 (default: all GPUs, or else cores)",
       [](O o, Text t) { o.job.devices.named = parse_devices(t); }},
      {"shares", "even|LIST", all,
       "Each device's part of a batch, such as 2,1,0 (default: by speed)",
       [](O o, Text t) {
         o.job.devices.shares = shares(t);
         o.job.devices.even_shares = o.job.devices.shares.empty();
       }},
      {"memory-limit", "SIZE[,SIZE...]", all,
       "For every device, or for each (default: what is free)",
       [](O o, Text t) { o.job.devices.memory_limits = sizes(t); }},
      {"place", "LAYERS=DEVICE", all, "Such as 'd0..d3=gpu:0' or 'head*=gpu:1'; may be repeated",
       [](O o, Text t) { o.job.devices.placement.push_back(parse_place_rule(t)); },
       Repeats::and_adds_to_config},
      {"micro-batches", "N", all,
       "Cut each batch into this many (default: as the planner finds best)",
       [](O o, Text t) { o.job.devices.micro_batches = count(t); }},
      {"plan", "FILE", train, "Follow this plan.json instead of measuring",
       [](O o, Text t) { o.job.devices.plan = TextFile{name(t)}; }},
      {"profile", "FILE", plan, "Plan for the hardware of this profile.json",
       [](O o, Text t) { o.job.devices.profile = TextFile{name(t)}; }},
      {"batch-norm", "global|local", train,
       "Statistics from the whole batch, or from each device's part (default: global)",
       [](O o, Text t) {
         o.job.devices.batch_norm =
             choice<BatchNorm>(t, {{"global", BatchNorm::global}, {"local", BatchNorm::local}});
       }},
      {"precision", "fp32|bf16|fp16", all,
       "Of products and convolutions (default: as the layers' policies say)",
       [](O o, Text t) {
         const auto named = [](Precision one) { return std::pair(precision_name(one), one); };
         o.job.model.precision = choice<Precision>(
             t, {named(Precision::fp32), named(Precision::bf16), named(Precision::fp16)});
       }},
      {"half-gradients", "", train, "Sum the replicas' gradients in bfloat16, for slow links",
       [](O o, Text t) { o.job.model.has_half_gradients = truth(t); }},
      {"transport", "shm|gloo|nccl", all, "How workers talk (default: the fastest that can)",
       [](O o, Text t) {
         const auto named = [](Transport way) { return std::pair(transport_name(way), way); };
         o.job.devices.transport = choice<Transport>(
             t, {named(Transport::shared_memory), named(Transport::gloo), named(Transport::nccl)});
       }},
      {"overwrite", "", train, "Start afresh, in place of whatever run is in --out",
       [](O o, Text t) { o.job.recovery.overwrite = truth(t); }},
      {"verbose", "0|1|2", all, "Only warnings, a progress bar (the default), or lines without it",
       [](O o, Text t) {
         o.verbosity = choice<Verbosity>(
             t, {{"0", Verbosity::warnings}, {"1", Verbosity::progress}, {"2", Verbosity::lines}});
       }},
      {"trace", "", train,
       fmt::format("Write up to {} steps to trace.json, for Perfetto", kTracedSteps),
       [](O o, Text t) { o.job.training.traces = truth(t); }},
      {"checkpoint-every", "50steps|10min", train,
       "How often to save (default: every minute, or less often if that is costly)", set_cadence},
      {"timeout", "SECONDS", all, "For any sign of progress (default: a slow worker is waited for)",
       [](O o, Text t) { o.job.recovery.deadlines.timeout = deadline(t); }},
      {"max-restarts", "N", all,
       fmt::format("After failures, within an hour (default: {})",
                   Options().job.recovery.max_restarts),
       [](O o, Text t) { o.job.recovery.max_restarts = small_number(t); }},
      {"forget-links", "", all, "Try again the transports that failed on this hardware before",
       [](O o, Text t) { o.job.recovery.forget_links = truth(t); }},
      {"coordinator", "HOST:PORT", all, "Where host 0 listens (default: as the launcher says)",
       [](O o, Text t) {
         o.cluster.coordinator = parse_endpoint(t);
         if (!o.cluster.coordinator)
           throw bad_input("expected HOST:PORT or [ADDRESS]:PORT, not '{}'", t);
       }},
      {"hosts", "N", all, "How many run this command; 1 sets any launcher aside",
       [](O o, Text t) { o.cluster.hosts = count(t); }},
      {"host-rank", "I", all, "Which of them this is, from 0",
       [](O o, Text t) { o.cluster.host_rank = small_number(t); }},
      {"max-hosts", "N", all, "The most to train with, as more join (default: --hosts)",
       [](O o, Text t) { o.cluster.max_hosts = count(t); }},
      {"min-hosts", "N", all, "The fewest to train with (default: all to begin with, and then 1)",
       [](O o, Text t) { o.job.recovery.min_hosts = count(t); }},
      {"wait-for-hosts", "SECONDS", all,
       fmt::format("For one to come (default: {}), or come back (default: {})",
                   format_seconds(Deadlines().first_arrival().count()),
                   format_seconds(Deadlines().return_of_host().count())),
       [](O o, Text t) { o.job.recovery.deadlines.host_grace = deadline(t); }},
  };
}

std::vector<Option> doctor_options() {
  std::vector<Option> options{{"no-links",
                               "",
                               {},
                               "Start no workers, and so test no links",
                               [](O o, Text t) { o.tests_links = !truth(t); }},
                              {"root",
                               "DIR",
                               {},
                               "Read the host's /sys, /proc, /dev and /etc below this folder",
                               [](O o, Text t) { o.root = name(t); }}};
  const std::vector<Option> running = running_options();
  for (const char* shared : {"devices", "transport", "timeout", "coordinator", "hosts", "host-rank",
                             "min-hosts", "wait-for-hosts"})
    options.push_back(find_option(running, shared));
  return options;
}

void check_data(const DataOptions& data, const Options& options, Text prefix, bool needs_labels) {
  if (!data.csv_files.empty() && !(data.x.empty() && data.y.empty())) {
    throw bad_input("give {0}data, or {0}x and {0}y, but not both", prefix);
  }
  if (!data.is_given()) {
    if (data.y.empty() && data.sample_weights.empty()) return;
    throw bad_input("{0}x and {0}y go together", prefix);
  }
  if (options.labels_by_file && (data.x.empty() || !data.y.empty())) {
    throw bad_input("--label-by-file goes with {0}x, and takes the place of {0}y", prefix);
  }
  if (!needs_labels || options.labels_by_file) return;
  if (!data.csv_files.empty() && options.csv.label.empty())
    throw bad_input("--label is required with {}data", prefix);
  if (data.csv_files.empty() && data.y.empty())
    throw bad_input("{0}y is required: {0}x and {0}y go together", prefix);
}

// An option that would have no effect is a mistake.
void check_needs(const Options& options) {
  const auto check = [](bool is_given, Text option, bool is_met, Text needed) {
    if (is_given && !is_met) throw bad_input("{} needs {}", option, needed);
  };
  const bool has_csv = !options.data.csv_files.empty() || !options.validation.csv_files.empty();
  const Monitoring& monitoring = options.job.training.monitoring;
  check(!options.csv.label.empty(), "--label", has_csv, "--data");
  check(!options.csv.skipped.empty(), "--skip-columns", has_csv, "--data");
  check(options.csv.has_header.has_value(), "--header", has_csv, "--data");
  check(options.channel.has_value(), "--channel", !options.data.x.empty(), "--x");
  check(options.labels_by_file || !options.classes.empty(),
        options.labels_by_file ? "--label-by-file" : "--classes", !options.user.has_data,
        "data in files or arrays");
  const TrainingConfig& training = options.job.training;
  for (const auto& [is_given, option] : training.validation_options()) {
    check(
        is_given, option,
        options.job.data.validation_split || options.validation.is_given() || options.user.has_data,
        "data to validate on");
  }
  if (training.validation_interval > 0 && training.validation_epochs > 1)
    throw bad_input("give --validate-every or --validation-freq, but not both");
  check(training.initial_epoch > 0, "--initial-epoch",
        training.epochs.value_or(0) > training.initial_epoch, "a greater --epochs");
  check(!monitoring.score.empty() || monitoring.min_delta,
        monitoring.min_delta ? "--min-delta" : "--monitor", monitoring.is_on(),
        "--early-stopping, --reduce-on-plateau or --keep-best");
  check(monitoring.plateau_factor || monitoring.least_rate,
        monitoring.least_rate ? "--min-learning-rate" : "--plateau-factor",
        monitoring.plateau_patience.has_value(), "--reduce-on-plateau");
}

}  // namespace

void Option::set(Options& options, std::string_view text) const {
  try {
    parse(options, text);
    options.job.given.emplace_back(name);
  } catch (const Error& error) {
    throw bad_input("{}: {}", spelling(), error.what()).with_hint(error.hint());
  }
}

std::vector<Option> options_for(Task task) {
  if (task == Task::test_links) return doctor_options();
  std::vector<Option> options;
  for (const auto group : {data_options, training_options, monitoring_options, running_options}) {
    std::ranges::move(group(), std::back_inserter(options));
  }
  std::erase_if(options, [&](const Option& o) { return std::ranges::count(o.tasks, task) == 0; });
  return options;
}

std::vector<Option> options_for_programs(Task task) {
  std::vector<Option> options = options_for(task);
  const std::vector<Option> of_files = data_options();
  std::erase_if(options, [&](const Option& option) {
    if (option.name == "validation-split" || option.name == "class-weight") return false;
    return option.name == "save-format" || (option.name == "out" && task != Task::train) ||
           std::ranges::count(of_files, option.name, &Option::name) > 0;
  });
  return options;
}

std::vector<Option> options_for_run() {
  std::vector<Option> options = running_options();
  std::erase_if(options,
                [](const Option& o) { return std::ranges::count(o.tasks, Task::train) == 0; });
  options.push_back(find_option(options_for(Task::train), "out"));
  return options;
}

const Option& find_option(const std::vector<Option>& known, std::string_view name) {
  if (const auto found = std::ranges::find(known, name, &Option::name); found != known.end())
    return *found;
  std::vector<std::string> names(known.size());
  std::ranges::transform(known, names.begin(), &Option::name);
  throw bad_input("there is no option --{} here", name)
      .with_hint(fmt::format("did you mean --{}?", nearest(name, names)));
}

void check_options(Task task, const Options& options) {
  const auto require = [](const std::string& value, Text what) {
    if (value.empty()) throw bad_input("{} is required", what);
  };
  const UserParts& user = options.user;
  const DeviceConfig& devices = options.job.devices;
  if (!user.has_model) require(options.model, "a model file");
  if (user.has_model && options.job.was_given("save-format"))
    throw bad_input("--save-format is for Keras models");
  if (task != Task::plan && !user.has_data && !options.data.is_given())
    throw bad_input("--x or --data is required");
  // A loss that is code may need no labels.
  check_data(options.data, options, "--",
             !user.has_model && (task == Task::train || task == Task::evaluate));
  check_data(options.validation, options, "--val-", /*needs_labels=*/!user.has_model);
  check_needs(options);
  if (task == Task::train || (task == Task::predict && !user.is_program))
    require(options.out, "--out");
  const bool has_shares = devices.even_shares || !devices.shares.empty();
  if (devices.plan && (has_shares || !devices.placement.empty() || devices.micro_batches)) {
    throw bad_input("--plan leaves nothing for --shares, --place or --micro-batches to decide");
  }
  if (devices.profile && (!devices.named.empty() || devices.transport || devices.even_shares ||
                          devices.plan || options.cluster.coordinator || options.cluster.hosts)) {
    throw bad_input(
        "--profile does not go with --devices, --transport, --shares even, --plan or hosts");
  }
  if (options.job.data.validation_split && options.validation.is_given()) {
    throw bad_input("give data to validate on, or --validation-split, but not both");
  }
}

}  // namespace abreast::engine
