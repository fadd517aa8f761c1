#include "agent/cluster/launchers.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "agent/cluster/tf_config.h"
#include "base/error.h"
#include "base/random.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr int kMostTasks = 1 << 16;
constexpr const char* kLoopback = "127.0.0.1";

class Launchers {
 public:
  Launchers(const Variables& variables, const Ancestry& ancestry, bool needs_address)
      : variables_(variables), ancestry_(ancestry), needs_address_(needs_address) {}

  Cluster read() const {
    if (has("LOCAL_RANK") && has("LOCAL_WORLD_SIZE")) return torchrun();
    if (has("OMPI_COMM_WORLD_SIZE")) return open_mpi();
    if (has("PMI_RANK") && has("MPI_LOCALNRANKS")) return hydra();  // Slurm sets the first too
    if (has("HOROVOD_SIZE")) return horovod();
    if (has("TF_CONFIG")) return read_tf_config(text("TF_CONFIG"));
    if (has("PET_NNODES")) return kubeflow();
    if (has("WORLD_SIZE") && has("RANK")) return older_pytorch_job();
    return has("SLURM_JOB_ID") ? slurm() : Cluster();
  }

  // Open MPI 4 passes the user's wishes on as variables. With 5 only its own command has them.
  bool binds_by_default() const {
    constexpr std::array kWishes{"bind",     "map-by",   "mapping_policy", "cpu-set",  "cpu_set",
                                 "cpu-list", "cpu_list", "rankfile",       "cpus-per", "cpus_per"};
    const auto is_wish = [&](const std::string& word) {
      return std::ranges::any_of(
          kWishes, [&](const char* wish) { return word.find(wish) != std::string::npos; });
    };
    const auto is_wished = [&](const auto& variable) {
      const std::string& name = variable.first;
      return (name.starts_with("OMPI_MCA_") || name.starts_with("PRTE_MCA_")) && is_wish(name);
    };
    const auto is_flag = [&](const std::string& word) {
      return word.starts_with('-') && is_wish(word);
    };
    return (has("OMPI_MCA_orte_bound_at_launch") || has("PRTE_LAUNCHED")) &&
           std::ranges::none_of(variables_, is_wished) &&
           std::ranges::none_of(ancestry_.command_of({"prterun"}), is_flag);
  }

 private:
  bool has(const std::string& name) const { return !optional(name).empty(); }

  std::string optional(const std::string& name) const {
    const auto found = variables_.find(name);
    return found == variables_.end() ? "" : std::string(trim(found->second));
  }

  std::string text(const std::string& name) const {
    if (has(name)) return optional(name);
    throw bad_input("{} is not set, though the launcher's other variables are", name)
        .with_hint("set it, or give --coordinator, --hosts and --host-rank");
  }

  Error malformed(const std::string& name, const std::string& expected) const {
    return bad_input("{} must be {}, not '{}'", name, expected, text(name));
  }

  int number(const std::string& name, int least, int most) const {
    const std::optional<int> value = parse_number<int>(text(name));
    if (value && *value >= least && *value <= most) return *value;
    throw malformed(name, fmt::format("a whole number from {} to {}", least, most));
  }

  Cluster ranked(const char* launcher, const std::string& rank, const std::string& size) const {
    Cluster cluster{.launcher = launcher};
    cluster.size = number(size, 1, kMostTasks);
    if (cluster.size > 1 || has(rank)) cluster.rank = number(rank, 0, cluster.size - 1);
    return cluster;
  }

  bool wants_address(const Cluster& cluster) const { return needs_address_ && cluster.size > 1; }

  void add_master(Cluster& cluster, const std::string& prefix) const {
    if (!wants_address(cluster)) return;
    std::string host = text(prefix + "MASTER_ADDR");
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    const int port = number(prefix + "MASTER_PORT", 1, 65535);
    cluster.coordinator = {{host, port}};
    if (!parse_endpoint(cluster.coordinator.front().text())) {
      throw malformed(prefix + "MASTER_ADDR", "a host's name or address");
    }
  }

  // Where a launcher gives no port, a few follow from the job's name. They lie below the range that
  // the kernel hands out.
  static void add_hosts(Cluster& cluster, const std::vector<std::string>& hosts) {
    const auto first = static_cast<int>(20'000 + RandomKey(0).with(cluster.job).bits(0) % 9'000);
    for (int port = first; port < first + 4; ++port) {
      for (const std::string& host : hosts) cluster.coordinator.push_back({host, port});
    }
  }

  Cluster torchrun() const {
    Cluster cluster = ranked("torchrun", "RANK", "WORLD_SIZE");
    cluster.tasks_share_hosts = true;
    cluster.job = optional("TORCHELASTIC_RUN_ID");
    add_master(cluster, "");
    if (!wants_address(cluster)) return cluster;
    if (number("LOCAL_WORLD_SIZE", 1, cluster.size) == cluster.size) {
      cluster.coordinator.front().host = kLoopback;
    }
    if (lowercase(optional("TORCHELASTIC_USE_AGENT_STORE")) == "true") {
      cluster.store_key = "abreast/port/" + optional("TORCHELASTIC_RESTART_COUNT");
    }
    return cluster;
  }

  // PyTorchJob has RANK and WORLD_SIZE too, but the first counts pods and the second processes.
  Cluster kubeflow() const {
    Cluster cluster =
        ranked(has("RANK") ? "PyTorchJob" : "TrainJob",
               has("PET_NODE_RANK") || !has("RANK") ? "PET_NODE_RANK" : "RANK", "PET_NNODES");
    add_master(cluster, has("PET_MASTER_ADDR") || !has("MASTER_ADDR") ? "PET_" : "");
    const std::string each = optional("PET_NPROC_PER_NODE");
    if (!each.empty() && each != "auto" && each != "gpu" && each != "cpu") {
      cluster.most_devices = number("PET_NPROC_PER_NODE", 1, kMostTasks);
    }
    return cluster;
  }

  Cluster older_pytorch_job() const {
    Cluster cluster = ranked("PyTorchJob", "RANK", "WORLD_SIZE");
    add_master(cluster, "");
    return cluster;
  }

  // These variables say where the launcher itself is, which is where the first task usually runs.
  Cluster beside_launcher(Cluster cluster, const std::string& local_size,
                          const std::vector<std::string>& launcher) const {
    cluster.tasks_share_hosts = true;
    if (!wants_address(cluster)) return cluster;
    if (has("MASTER_ADDR") && has("MASTER_PORT")) {
      add_master(cluster, "");
    } else if (number(local_size, 1, cluster.size) == cluster.size) {
      add_hosts(cluster, {kLoopback});
    } else if (!launcher.empty()) {
      add_hosts(cluster, launcher);
    } else {
      throw bad_input("{} does not say where its first task runs", cluster.launcher)
          .with_hint("add --coordinator HOST:PORT, with that task's host and any free port");
    }
    return cluster;
  }

  Cluster open_mpi() const {
    Cluster cluster = ranked("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    cluster.job = optional(has("PMIX_NAMESPACE") ? "PMIX_NAMESPACE" : "OMPI_MCA_ess_base_jobid");
    // As in "1530265600.0;tcp://10.0.0.1,172.17.0.1:55221".
    std::vector<std::string> launcher;
    for (const std::string& part : split(optional("OMPI_MCA_orte_hnp_uri"), ';')) {
      if (part.starts_with("tcp://")) launcher = split(part.substr(6, part.rfind(':') - 6), ',');
    }
    return beside_launcher(cluster, "OMPI_COMM_WORLD_LOCAL_SIZE", launcher);
  }

  // The launcher of MPICH and of Intel MPI. Only its proxy's command says where it listens.
  Cluster hydra() const {
    Cluster cluster = ranked("MPICH", "PMI_RANK", "PMI_SIZE");
    cluster.job = optional("I_MPI_HYDRA_UUID");
    std::vector<std::string> launcher;
    const std::vector<std::string> proxy = ancestry_.command_of({"hydra_pmi_proxy"});
    if (const auto flag = std::ranges::find(proxy, "--control-port"); proxy.end() - flag > 1) {
      cluster.job = flag[1];
      launcher = {flag[1].substr(0, flag[1].rfind(':'))};
    }
    return beside_launcher(cluster, "MPI_LOCALNRANKS", launcher);
  }

  Cluster horovod() const {
    Cluster cluster = ranked("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE");
    cluster.job = optional("HOROVOD_GLOO_RENDEZVOUS_PORT");
    const char* address = "HOROVOD_GLOO_RENDEZVOUS_ADDR";
    return beside_launcher(cluster, "HOROVOD_LOCAL_SIZE",
                           has(address) ? std::vector{text(address)} : std::vector<std::string>());
  }

  // Whether the user typed this command into a task's shell, as after `srun --pty bash`. A step
  // that is started from there inherits the first variable.
  bool is_typed_into_a_task() const {
    return has("SLURM_PTY_PORT") &&
           !ancestry_.is_part_of(parse_number<int>(optional("SLURM_TASK_PID")).value_or(0));
  }

  // A batch script has the job's variables too, but is one process: only srun makes a step.
  Cluster slurm() const {
    if (!has("SLURM_STEP_NODELIST")) {
      const std::string nodes = optional("SLURM_JOB_NUM_NODES");
      if (nodes.empty() || nodes == "1") return {};
      return {.warning = fmt::format("Slurm gave this job {} nodes, but only srun starts a command "
                                     "on them all; this one runs on one",
                                     nodes)};
    }
    Cluster cluster = ranked("Slurm", "SLURM_PROCID",
                             has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS");
    if (cluster.size > 1 && cluster.rank == 0 && is_typed_into_a_task()) {
      return {.warning =
                  fmt::format("srun gave this shell's step {} tasks, but a command that is "
                              "typed into it runs in one; to use them all, start it with srun",
                              cluster.size)};
    }
    cluster.tasks_share_hosts = true;
    cluster.job = text("SLURM_JOB_ID") + "." + optional("SLURM_STEP_ID");
    const auto nodes = expand_host_list(text("SLURM_STEP_NODELIST"));
    if (!nodes) throw malformed("SLURM_STEP_NODELIST", "a list such as gnode[10,20-22]");
    if (has("SLURM_STEP_TASKS_PER_NODE")) {
      const auto counts = expand_counts(text("SLURM_STEP_TASKS_PER_NODE"));
      if (!counts || counts->size() != nodes->size()) {
        throw malformed("SLURM_STEP_TASKS_PER_NODE", "a count for each node, such as 2(x3),1");
      }
      // Only the usual distribution, in blocks, lets ranks be told from the counts.
      const bool is_in_blocks =
          !has("SLURM_DISTRIBUTION") || optional("SLURM_DISTRIBUTION").starts_with("block");
      for (size_t i = 0; is_in_blocks && i < nodes->size(); ++i) {
        for (int n = 0; n < (*counts)[i] && std::ssize(cluster.task_names) < cluster.size; ++n) {
          cluster.task_names.push_back(
              fmt::format("task {} ({})", cluster.task_names.size(), (*nodes)[i]));
        }
      }
    }
    if (wants_address(cluster))
      add_hosts(cluster, {nodes->size() == 1 ? kLoopback : nodes->front()});
    return cluster;
  }

  const Variables& variables_;
  const Ancestry& ancestry_;
  bool needs_address_;
};

}  // namespace

std::string Cluster::task_name(int task) const {
  if (task < std::ssize(task_names)) return task_names[task];
  return fmt::format("{} {}", tasks_share_hosts ? "task" : "host", task);
}

Cluster read_cluster(const ClusterOptions& options, const Variables& variables,
                     const Ancestry& ancestry) {
  const auto& [coordinator, hosts, host_rank, max_hosts] = options;
  const Launchers launchers(variables, ancestry, /*needs_address=*/!coordinator);
  Cluster cluster;
  if (hosts || host_rank) {
    const int most = max_hosts.value_or(hosts.value_or(0));
    if (!hosts || (most > 1 && (!host_rank || !coordinator))) {
      throw bad_input("--coordinator, --hosts and --host-rank go together");
    }
    if (host_rank.value_or(0) >= most) {
      throw bad_input("--host-rank must be from 0 to {}, not {}", most - 1, *host_rank);
    }
    cluster = {.launcher = "--coordinator", .rank = host_rank.value_or(0), .size = *hosts};
  } else {
    cluster = launchers.read();
  }
  cluster.is_bound_by_default = launchers.binds_by_default();
  cluster.most_tasks = max_hosts;
  if (cluster.capacity() < cluster.size)
    throw bad_input("--max-hosts is {}, but the job begins with {}", *max_hosts, cluster.size);
  if (cluster.capacity() > 1 && !coordinator && cluster.coordinator.empty() && max_hosts)
    throw bad_input("--max-hosts needs --coordinator, at which the other hosts can find this one");
  if (!coordinator) return cluster;
  if (cluster.launcher.empty()) {
    throw bad_input("--coordinator needs --hosts and --host-rank, or a launcher that gives those");
  }
  cluster.coordinator = {*coordinator};
  return cluster;
}

}  // namespace abreast::engine
