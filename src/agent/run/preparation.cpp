#include "agent/run/preparation.h"

#include <algorithm>
#include <sstream>

#include "agent/cluster/selection.h"
#include "agent/network/secret.h"
#include "agent/run/identity.h"
#include "agent/run/inputs.h"
#include "agent/run/prediction_table.h"
#include "base/text.h"
#include "core/plan/plan_file.h"

namespace abreast::engine {
namespace {

std::string variable(const Environment& environment, const std::string& name,
                     const char* otherwise) {
  const auto found = environment.variables.find(name);
  return found == environment.variables.end() ? otherwise : found->second;
}

// This asks in a process of its own, because a broken driver can freeze whoever asks.
GpuSurvey ask_for_gpus(const Environment& environment, const Deadlines& deadlines) try {
  EventLoop event_loop;
  // A short --timeout is meant for a job that is running, not for a driver that is starting.
  const Seconds deadline = std::max(deadlines.timeout.value_or(Seconds(120)), Seconds(30));
  return std::get<GpuSurvey>(run_helper_job(environment.worker_command, {.task = Task::survey_gpus},
                                            deadline, event_loop));
} catch (const Error& error) {
  throw Error(error.failure(), "asking CUDA for its GPUs failed: {}", error.what())
      .with_hint("see whether `nvidia-smi` works, or choose CPU cores with --devices");
}

std::vector<std::string> own_command() {
  std::vector<std::string> words;
  std::istringstream line(read_text("/proc/self/cmdline").value_or(""));
  for (std::string word; std::getline(line, word, '\0');) words.push_back(word);
  return words;
}

void read_text_file(std::optional<TextFile>& file, PreparedJob& prepared) {
  if (!file) return;
  file->text = Mapping(open_input(prepared.input_paths.emplace_back(file->name)).get()).bytes();
}

// A plan's file gives the batch, its kind of normalisation and the devices. Other devices may be
// named in their place, but the rest must agree.
void adopt_plan(const TextFile& file, const Cluster& cluster, Job& job) {
  const StoredPlan stored = read_plan(file.text, file.name).stored;
  const auto adopt = [&]<typename T>(std::optional<T>& option, T planned, std::string_view name) {
    if (option.value_or(planned) != planned)
      throw bad_input("{} differs from that of {}", name, file.name);
    option = planned;
  };
  adopt(job.data.batch_size, stored.plan.batch_size, "--batch-size");
  adopt(job.devices.batch_norm, stored.plan.batch_norm, "--batch-norm");
  // Among several tasks, each finds its own devices, and the plan's ids count through them all.
  const auto has_host = [](const std::string& name) {
    return name.find('/', 1) != std::string::npos;
  };
  if (!job.devices.named.empty() || cluster.capacity() > 1 ||
      std::ranges::any_of(stored.devices, has_host)) {
    return;
  }
  std::ranges::transform(stored.devices, std::back_inserter(job.devices.named), parse_device);
}

void open_files(PreparedJob& prepared) {
  Inputs inputs = open_inputs(prepared.job().task, prepared.options);
  prepared.input_paths = std::move(inputs.paths);
  prepared.columns = std::move(inputs.columns);
  prepared.node.worker_spec.files = std::move(inputs.files);
  prepared.node.worker_spec.descriptors = std::move(inputs.descriptors);
}

void settle_batches(PreparedJob& prepared) {
  Job& job = prepared.options.job;
  read_text_file(job.devices.profile, prepared);
  read_text_file(job.devices.plan, prepared);
  if (job.devices.plan) adopt_plan(*job.devices.plan, prepared.node.cluster, job);

  if (!prepared.options.user.has_data) job.data.batch_size = job.batch_size();
  if (job.data.batch_size && job.devices.micro_batches > job.data.batch_size) {
    throw bad_input("--micro-batches {} is more than the batch's {}", *job.devices.micro_batches,
                    format_count(job.batch_size(), "sample"));
  }
  const std::optional<DataSource>& data = prepared.node.worker_spec.files.data;
  if (job.task == Task::train && data)
    prepared.last_step =
        job.training.last_step(divide_up(count_of(data->samples), job.batch_size()));
}

void find_devices(PreparedJob& prepared, const Environment& environment) {
  DeviceConfig& config = prepared.options.job.devices;
  NodeContext& node = prepared.node;
  const Host& host = node.worker_spec.host;
  const std::string visible(trim(variable(environment, "CUDA_VISIBLE_DEVICES", "all")));
  DeviceRequest request{config.named, visible.empty() || visible == "-1",
                        node.cluster.capacity() > 1};
  std::vector<int64_t> limits = config.memory_limits;
  if (config.profile) {  // one worker reads the model, and the file says the rest
    request.named = {{.cores = host.allowed_cores}};
    limits.clear();
  }
  const DeviceSelection selection = select_devices(
      request, host, [&] { return ask_for_gpus(environment, prepared.job().recovery.deadlines); });
  const std::vector<Device>& devices = selection.devices;
  if (limits.size() > 1) check_one_for_each("--memory-limit", limits.size(), devices.size());
  node.worker_spec.visible_gpus = visible_gpus(environment.variables, selection.gpus.size());
  node.resources = node_resources(request, selection, host, limits, environment.variables);
  if (const std::optional<int> most = node.cluster.most_devices; most && request.named.empty()) {
    node.resources.most = std::min<size_t>(node.resources.most, *most);
  }

  if (prepared.job().task == Task::test_links && request.named.empty() &&
      !devices.front().is_gpu()) {
    node.resources.most =
        std::min<size_t>(node.resources.most, 4);  // one core's links are like another's
  }
  const bool is_free = request.named.empty() && config.shares.empty() && !config.even_shares &&
                       config.placement.empty() && node.cluster.capacity() == 1;
  if (is_free && node.resources.most > 1 && !devices.front().is_gpu()) {
    config.all_cores = Device{.cores = host.worker_cores()};
  }
}

}  // namespace

PreparedJob prepare(Task task, Options options, Cluster cluster, const Environment& environment) {
  PreparedJob prepared{std::move(options)};
  Job& job = prepared.options.job;
  job.task = task;
  if (prepared.options.user.has_model) job.model.save_format = SaveFormat::safetensors;
  const std::string& out = prepared.options.out;
  job.data.packs_predictions =
      task == Task::predict && (prediction_delimiter(out) || lowercase(out).ends_with(".npz"));

  NodeContext& node = prepared.node;
  node.cluster = std::move(cluster);
  if (node.cluster.is_bound_by_default) node.worker_spec.host = Host::unbound();
  node.deadlines = job.recovery.deadlines;
  node.worker_spec.worker_command = environment.worker_command;

  node.worker_spec.is_reusable =
      task == Task::train && !prepared.options.user.is_program && job.recovery.max_restarts > 0;
  const bool is_alone = node.cluster.capacity() == 1;
  const Secret secret =
      is_alone ? Secret() : find_secret(node.cluster, environment.variables, own_command());
  prepared.instructions = secret.instructions;

  if (task != Task::test_links) open_files(prepared);
  if (environment.callback_file >= 0 && !is_alone) {
    const Descriptor& copy =
        node.worker_spec.descriptors.emplace_back(duplicate(environment.callback_file));
    node.worker_spec.files.weights_copy = {"the trained weights", copy.get()};
  }
  settle_batches(prepared);
  find_devices(prepared, environment);
  if (task != Task::train && is_alone) return prepared;
  prepared.run = run_facts(prepared.options, node.worker_spec.files);
  if (is_alone) return prepared;
  node.credentials = make_credentials(node.cluster.job, secret.text,
                                      job_facts(prepared.run, job, node.cluster.capacity()));
  return prepared;
}

void PreparedJob::refuse_to_replace_input(const Path& path) const {
  for (const Path& input : input_paths) {
    if (std::error_code absent; !equivalent(input, path, absent)) continue;
    throw bad_input("writing {} would replace the input {}", path.string(), input.string())
        .with_hint("choose another --out");
  }
}

}  // namespace abreast::engine
