#pragma once

// What schedulers and launchers tell a task about its job. docs/clusters.md has the table.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "agent/cluster/ancestry.h"
#include "base/endpoint.h"
#include "base/environment.h"

namespace abreast::engine {

struct Cluster {
  std::string launcher;                 // empty if there is none
  int rank = 0;                         // of this task; the first chief's is 0
  int size = 1;                         // the tasks that the job begins with
  std::optional<int> most_tasks;        // with those that may join it later
  std::vector<std::string> task_names;  // by rank, if the launcher gives any
  bool tasks_share_hosts = false;
  std::optional<int> most_devices;
  // The launcher has confined the task to a core or a socket, though nobody asked it to.
  bool is_bound_by_default = false;
  std::string job;  // tells this job from others that might meet it

  // Where the chief may be. It takes the first port that is free, and the others try them all.
  std::vector<Endpoint> coordinator;
  // If that place is torchrun's own store: the key there under which the chief leaves its port.
  std::string store_key;

  std::string bystander;  // why this task has no part in the job, if it has none
  std::string warning;

  int capacity() const { return most_tasks.value_or(size); }
  std::string task_name(int task) const;
};

// --coordinator, --hosts, --host-rank and --max-hosts.
struct ClusterOptions {
  std::optional<Endpoint> coordinator;
  std::optional<int> hosts;
  std::optional<int> host_rank;
  std::optional<int> max_hosts;
};

// Options win over any launcher, and an inner launcher over the one that started it.
Cluster read_cluster(const ClusterOptions& options, const Variables& variables,
                     const Ancestry& ancestry = Ancestry::current());

}  // namespace abreast::engine
