#include "agent/ranks/rank_layout.h"

#include "agent/run/launcher.h"
#include "agent/run/option_values.h"
#include "base/socket.h"

namespace abreast::engine {
namespace {

constexpr int kTorchrunsPort = 29500;

Options for_this_host(const Options& options) {
  Options own;
  own.user.has_model = own.user.has_data = true;  // it needs neither
  own.cluster.hosts = 1;
  own.job.devices = options.job.devices;
  own.job.recovery.forget_links = options.job.recovery.forget_links;
  own.job.recovery.deadlines = options.job.recovery.deadlines;
  return own;
}

// torchrun's flags win over what a launcher says.
void find_hosts(const Options& options, const Variables& variables, RankLayout& layout) {
  const TorchrunOptions& flags = options.torchrun;
  if (flags.is_standalone && (flags.hosts.value_or(1) > 1 || flags.address || flags.port))
    throw bad_input("--standalone is for one host, and chooses its own address and port");
  const bool is_told = flags.is_standalone || flags.hosts == 1 || (flags.hosts && flags.host_rank);
  const Cluster cluster = is_told ? Cluster() : read_cluster(options.cluster, variables);
  layout.hosts = flags.hosts.value_or(cluster.size);
  layout.host_rank = flags.host_rank.value_or(cluster.rank);
  if (!is_told && layout.hosts != cluster.size)
    throw bad_input("--nnodes {} needs --node-rank, or a launcher with as many tasks",
                    layout.hosts);
  if (layout.host_rank >= layout.hosts)
    throw bad_input("--node-rank must be from 0 to {}", layout.hosts - 1);
  if (layout.hosts > 1 && !flags.address && cluster.coordinator.empty())
    throw bad_input("--nnodes {} needs --master-addr or --rdzv-endpoint", layout.hosts);
  layout.master = cluster.coordinator.empty()
                      ? Endpoint{"127.0.0.1", layout.hosts > 1 ? kTorchrunsPort : 0}
                      : cluster.coordinator.front();
  layout.master = {flags.address.value_or(layout.master.host),
                   flags.port.value_or(layout.master.port)};
  if (layout.master.port == 0) layout.master.port = own_end(listen_at({"127.0.0.1", 0}).get()).port;
}

int local_size_of(const Options& options, const NodeResources& resources, const Host& host) {
  const std::string& wanted = options.torchrun.processes;
  const auto devices = static_cast<int>(resources.devices.size());
  if (wanted == "gpu" && !resources.devices.front().device.is_gpu())
    throw bad_input("--nproc-per-node gpu needs a GPU, and there is none");
  const int size = wanted == "cpu" ? static_cast<int>(host.allowed_cores.size())
                                   : parse_number<int>(wanted).value_or(devices);
  if (resources.is_named && size != devices)
    throw bad_input("--nproc-per-node is {}, and --devices names {}", size, devices);
  return size;
}

}  // namespace

Variables RankLayout::variables(int local_rank, int restarts, int max_restarts) const {
  Variables variables{{"MASTER_ADDR", master.host},
                      {"ROLE_NAME", "default"},
                      {"TORCHELASTIC_RUN_ID", run_id},
                      {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
  for (const auto& [name, number] : {std::pair("RANK", rank(local_rank)),
                                     {"LOCAL_RANK", local_rank},
                                     {"GROUP_RANK", host_rank},
                                     {"ROLE_RANK", rank(local_rank)},
                                     {"WORLD_SIZE", hosts * local_size},
                                     {"LOCAL_WORLD_SIZE", local_size},
                                     {"GROUP_WORLD_SIZE", hosts},
                                     {"ROLE_WORLD_SIZE", hosts * local_size},
                                     {"MASTER_PORT", master.port},
                                     {"TORCHELASTIC_RESTART_COUNT", restarts},
                                     {"TORCHELASTIC_MAX_RESTARTS", max_restarts}}) {
    variables[name] = std::to_string(number);
  }
  if (visible_gpus) variables["CUDA_VISIBLE_DEVICES"] = *visible_gpus;
  return variables;
}

std::vector<Option> torchrun_options() {
  using namespace values;
  using O = Options&;
  const auto set_processes = [](O o, Text t) {
    o.torchrun.processes =
        t == "auto" || t == "gpu" || t == "cpu" ? std::string(t) : std::to_string(count(t));
  };
  const auto set_hosts = [](O o, Text t) {
    const std::vector<std::string> range = split(t, ':');
    if (range.front() != range.back())
      throw bad_input("the number of hosts cannot vary, as in '{}'", t);
    o.torchrun.hosts = count(range.front());
  };
  const auto set_port = [](O o, Text t) {
    o.torchrun.port = number<int>(t, "a port", [](int port) { return port >= 0 && port <= 65535; });
  };
  const auto set_endpoint = [set_port](O o, Text t) {
    const size_t colon = t.ends_with(']') ? Text::npos : t.rfind(':');
    const std::optional<Endpoint> place = parse_endpoint(fmt::format("{}:1", t.substr(0, colon)));
    if (!place) throw bad_input("expected HOST or HOST:PORT, not '{}'", t);
    o.torchrun.address = place->host;
    if (colon != Text::npos) set_port(o, t.substr(colon + 1));
  };
  return {
      {"nproc-per-node",
       "N|auto|gpu|cpu",
       {},
       "As in torchrun (default: one for each device)",
       set_processes},
      {"nnodes", "N", {}, "As in torchrun (default: as the launcher says)", set_hosts},
      {"node-rank",
       "I",
       {},
       "As in torchrun",
       [](O o, Text t) { o.torchrun.host_rank = small_number(t); }},
      {"master-addr",
       "HOST",
       {},
       "As in torchrun",
       [](O o, Text t) { o.torchrun.address = name(t); }},
      {"master-port", "PORT", {}, "As in torchrun", set_port},
      {"standalone",
       "",
       {},
       "As in torchrun",
       [](O o, Text t) { o.torchrun.is_standalone = truth(t); }},
      {"rdzv-endpoint", "HOST[:PORT]", {}, "As in torchrun; it must be host 0", set_endpoint},
      {"rdzv-id", "ID", {}, "As in torchrun", [](O o, Text t) { o.torchrun.run_id = name(t); }},
      {"rdzv-backend",
       "c10d|static",
       {},
       "Either way, the ranks meet at rank 0",
       [](O, Text t) { choice<bool>(t, {{"c10d", true}, {"static", true}}); }},
  };
}

bool has_torchrun_options(const Options& options) {
  return std::ranges::any_of(
      torchrun_options(), [&](const Option& option) { return options.job.was_given(option.name); });
}

void refuse_other_options(const Options& options) {
  constexpr std::array kFollowed{"devices",      "transport",   "timeout", "max-restarts",
                                 "forget-links", "coordinator", "hosts",   "host-rank"};
  const std::vector<Option> flags = torchrun_options();
  for (const std::string& name : options.job.given) {
    if (std::ranges::count(kFollowed, name) + std::ranges::count(flags, name, &Option::name) == 0)
      throw bad_input("--{} has no effect on a script that calls init_process_group itself", name);
  }
}

RankLayout lay_out_ranks(const Options& options, const Environment& environment) {
  const NodeContext node = prepare(Task::test_links, for_this_host(options), {}, environment).node;
  RankLayout layout{.local_size = local_size_of(options, node.resources, node.worker_spec.host),
                    .run_id = options.torchrun.run_id};
  std::vector<std::string> gpus;
  for (const AvailableDevice& offered : node.resources.devices) {
    layout.devices.push_back(offered.device);
    if (offered.device.is_gpu()) gpus.push_back(node.worker_spec.visible_gpus[offered.device.gpu]);
  }
  if (node.resources.is_named) layout.visible_gpus = fmt::format("{}", fmt::join(gpus, ","));
  layout.pins_cores = node.resources.is_named && gpus.empty();
  find_hosts(options, environment.variables, layout);
  return layout;
}

Route find_route(const RankLayout& layout, const std::string& backend, const Options& options,
                 const Environment& environment) {
  constexpr int kMostCores = 4;  // one core's links are like another's
  const bool has_gpus = layout.devices.front().is_gpu();
  const bool wants_nccl =
      has_gpus && (backend.empty() || backend.find("nccl") != std::string::npos);
  Options test = for_this_host(options);
  DeviceConfig& devices = test.job.devices;
  devices.named = layout.devices;
  devices.named.resize(std::min({static_cast<int>(layout.devices.size()), layout.local_size,
                                 has_gpus ? INT32_MAX : kMostCores}));
  if (devices.transport == Transport::shared_memory)
    throw bad_input("PyTorch has no --transport shm");
  if (!wants_nccl) devices.transport = devices.transport.value_or(Transport::gloo);
  // Hosts test their links apart, and could not agree to leave NCCL.
  if (wants_nccl && layout.hosts > 1)
    devices.transport = devices.transport.value_or(Transport::nccl);
  Route route{.transport = devices.transport.value_or(Transport::nccl)};
  if (devices.named.size() < 2) return route;
  run_task(Task::test_links, test, environment, [&](Chief& chief) {
    Launcher launcher(chief, {});
    launcher.run();
    route = launcher.route();
  });
  return route;
}

}  // namespace abreast::engine
