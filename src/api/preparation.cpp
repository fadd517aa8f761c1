#include "api/preparation.h"

#include <algorithm>

#include <fcntl.h>
#include "api/identity.h"
#include "api/inputs.h"
#include "api/prediction_table.h"
#include "base/text.h"
#include "plan/plan_file.h"

namespace abreast {
namespace {

std::string variable(const Environment& environment, const std::string& name,
                     const char* otherwise) {
  const auto found = environment.variables.find(name);
  return found == environment.variables.end() ? otherwise : found->second;
}

// In a process of its own, because a broken driver can freeze whoever asks.
GpuSurvey ask_for_gpus(const Environment& environment, const Deadlines& deadlines) try {
  Waiting waiting;
  // A short --timeout is meant for a job that is running, not for a driver that is starting.
  const Seconds deadline = std::max(deadlines.timeout.value_or(Seconds(120)), Seconds(30));
  return std::get<GpuSurvey>(
      run_errand(environment.worker_command, {.task = Task::survey_gpus}, deadline, waiting));
} catch (const Error& error) {
  throw Error(error.failure(), "asking CUDA for its GPUs failed: {}", error.what())
      .with_hint("see whether `nvidia-smi` works, or choose CPU cores with --devices");
}

TextFile read_text_file(const std::string& path) {
  return {path, std::string(Mapping(open_input(path).get()).bytes())};
}

// A plan's file gives the batch, its kind of normalisation and the devices. Other devices may be
// named in their place, but the rest must agree.
void adopt_plan(const TextFile& file, const Cluster& cluster, Options& options) {
  const StoredPlan stored = read_plan(file.text, file.name).stored;
  const auto adopt = [&]<typename T>(std::optional<T>& option, T planned, std::string_view name) {
    if (option.value_or(planned) != planned)
      throw bad_input("{} differs from that of {}", name, file.name);
    option = planned;
  };
  adopt(options.batch_size, stored.plan.batch_size, "--batch-size");
  adopt(options.batch_norm, stored.plan.batch_norm, "--batch-norm");
  // Among several tasks, each finds its own devices, and the plan's ids count through them all.
  const auto has_host = [](const std::string& name) {
    return name.find('/', 1) != std::string::npos;
  };
  if (!options.devices.empty() || cluster.size > 1 ||
      std::ranges::any_of(stored.devices, has_host)) {
    return;
  }
  std::ranges::transform(stored.devices, std::back_inserter(options.devices), parse_device);
}

void open_files(PreparedJob& prepared) {
  Inputs inputs = open_inputs(prepared.job.task, prepared.options);
  prepared.input_paths = std::move(inputs.paths);
  prepared.columns = std::move(inputs.columns);
  prepared.station.provisions.files = std::move(inputs.files);
  prepared.station.provisions.descriptors = std::move(inputs.descriptors);
}

void make_request(PreparedJob& prepared) {
  Options& options = prepared.options;
  Job& job = prepared.job;
  Planning& planning = job.planning;
  planning.rules = options.place;
  planning.memory_limits = options.memory_limits;
  if (!options.profile.empty()) {
    planning.profile = read_text_file(prepared.input_paths.emplace_back(options.profile));
  }
  if (!options.plan.empty()) {
    planning.plan = read_text_file(prepared.input_paths.emplace_back(options.plan));
    adopt_plan(*planning.plan, prepared.station.cluster, options);
  }
  const bool trains = job.task == Task::train || job.task == Task::plan;
  const int64_t batch_size =
      options.batch_size.value_or(trains ? Options::kTrainingBatch : Options::kInferenceBatch);
  planning.request = {.batch_size = batch_size,
                      .batch_norm = options.batch_norm.value_or(BatchNorm::global),
                      .shares = options.shares};
  job.micro_batches = options.micro_batches;
  if (options.micro_batches && (options.batch_size || !options.own.has_data)) {
    if (*options.micro_batches > batch_size) {
      throw bad_input("--micro-batches {} is more than the batch's {}", *options.micro_batches,
                      format_count(batch_size, "sample"));
    }
    planning.request.micro_batch_size = divide_up(batch_size, *options.micro_batches);
  }
  const std::optional<DataSource>& data = prepared.station.provisions.files.data;
  if (job.task == Task::train && data)
    prepared.last_step = job.last_step(divide_up(count_of(data->samples), batch_size));
}

void find_devices(PreparedJob& prepared, const Environment& environment) {
  const Options& options = prepared.options;
  Station& station = prepared.station;
  const Host& host = station.provisions.host;
  const std::string visible(trim(variable(environment, "CUDA_VISIBLE_DEVICES", "all")));
  DeviceRequest request{options.devices, visible.empty() || visible == "-1",
                        station.cluster.size > 1};
  std::vector<int64_t> limits = options.memory_limits;
  if (prepared.job.planning.profile) {  // one worker reads the model, and the file says the rest
    request.named = {{.cores = host.allowed_cores}};
    limits.clear();
  }
  const DeviceSelection selection =
      select_devices(request, host, [&] { return ask_for_gpus(environment, options.deadlines); });
  const std::vector<Device>& devices = selection.devices;
  if (limits.size() > 1) check_one_for_each("--memory-limit", limits.size(), devices.size());
  station.provisions.visible_gpus = visible_gpus(environment.variables, selection.gpus.size());
  station.offer = make_offer(request, selection, host, limits, environment.variables);
  if (const std::optional<int> most = station.cluster.most_devices; most && request.named.empty()) {
    station.offer.most = std::min<size_t>(station.offer.most, *most);
  }

  if (prepared.job.task == Task::test_links && request.named.empty() && !devices.front().is_gpu()) {
    station.offer.most =
        std::min<size_t>(station.offer.most, 4);  // one core's links are like another's
  }
  const bool is_free = request.named.empty() && options.shares.empty() && !options.even_shares &&
                       options.place.empty() && station.cluster.size == 1;
  if (is_free && station.offer.most > 1 && !devices.front().is_gpu()) {
    prepared.job.planning.all_cores = Device{.cores = host.worker_cores()};
  }
}

}  // namespace

PreparedJob prepare(Task task, Options options, Cluster cluster, const Environment& environment) {
  PreparedJob prepared;
  Job& job = prepared.job;
  job.task = task;
  job.overrides = options.overrides;
  job.has_own_code = options.own.has_code;
  job.given = options.given;
  job.reviews = options.own.reviews;
  job.epochs = options.epochs;
  job.steps = options.steps;
  if (options.own.has_data) job.validation_split = options.validation_split;
  job.seed = options.seed;
  job.shuffle = options.shuffle;
  job.traces = options.traces;
  job.class_weights = options.class_weights;
  job.monitoring = options.monitoring;
  if (options.own.has_model) options.save_format = keras::SaveFormat::safetensors;
  job.save_format = options.save_format;
  job.packs_predictions = task == Task::predict && (prediction_delimiter(options.out) ||
                                                    lowercase(options.out).ends_with(".npz"));
  job.steps_between_validations = options.validation_steps;
  job.steps_between_checkpoints = options.checkpoint_steps;
  Station& station = prepared.station;
  station.cluster = std::move(cluster);
  if (station.cluster.is_bound_by_default) station.provisions.host = Host::unbound();
  station.deadlines = options.deadlines;
  station.provisions.worker_command = environment.worker_command;
  prepared.options = std::move(options);

  if (task != Task::test_links) open_files(prepared);
  if (environment.review_file >= 0 && station.cluster.rank > 0) {
    const Descriptor& copy = station.provisions.descriptors.emplace_back(
        check_system(fcntl(environment.review_file, F_DUPFD_CLOEXEC, 0), "fcntl"));
    station.provisions.files.weights_copy = {"the trained weights", copy.get()};
  }
  make_request(prepared);
  find_devices(prepared, environment);
  if (task != Task::train && station.cluster.size == 1) return prepared;
  prepared.run = run_facts(prepared.options, job, station.provisions.files);
  station.credentials = {station.cluster.job, variable(environment, kTokenVariable, ""),
                         job_facts(prepared.run, prepared.options, job, station.cluster.size)};
  return prepared;
}

void PreparedJob::refuse_to_replace_input(const Path& path) const {
  for (const Path& input : input_paths) {
    if (std::error_code absent; !equivalent(input, path, absent)) continue;
    throw bad_input("writing {} would replace the input {}", path.string(), input.string())
        .with_hint("choose another --out");
  }
}

}  // namespace abreast
