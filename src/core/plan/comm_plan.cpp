#include "core/plan/comm_plan.h"

#include <algorithm>
#include <set>
#include <utility>

namespace abreast::engine {
namespace {

std::vector<int> stages_of_nodes(const Plan& plan) {
  std::vector<int> stages;
  for (int index = 0; index < std::ssize(plan.stages); ++index) {
    stages.resize(plan.stages[index].nodes.end, index);
  }
  return stages;
}

void trace_values(const Graph& graph, const Plan& plan, CommPlan& comm_plan) {
  constexpr int kFromData = -1;
  const std::vector<int> stage_of = stages_of_nodes(plan);
  std::vector<int> maker(graph.values.size(), kFromData);
  std::map<std::pair<int, ValueId>, NodeId> last_reader;
  comm_plan.reads_inputs.resize(plan.stages.size());
  const auto read = [&](ValueId value, int stage, NodeId reader) {
    const bool is_first = last_reader.insert_or_assign({stage, value}, reader).second;
    if (maker[value] == kFromData) {
      comm_plan.reads_inputs[stage] = true;
    } else if (maker[value] != stage && is_first) {
      comm_plan.edges.push_back({.value = value, .from = maker[value], .to = stage});
    }
  };
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    for (const ValueId input : graph.nodes[id].inputs) read(input, stage_of[id], id);
    for (const ValueId output : graph.nodes[id].outputs) maker[output] = stage_of[id];
  }
  for (const ValueId output : graph.outputs) {
    read(output, stage_of.back(), -1);
    last_reader.erase({stage_of.back(), output});
  }
  for (const Edge& edge : comm_plan.edges) last_reader.erase({edge.from, edge.value});
  comm_plan.last_uses.resize(graph.nodes.size());
  for (const auto& [use, node] : last_reader) comm_plan.last_uses[node].push_back(use.second);
}

class Bucketing {
 public:
  Bucketing(const Graph& graph, const Plan& plan, CommPlan& comm_plan)
      : graph_(graph),
        plan_(plan),
        comm_plan_(comm_plan),
        holders_(graph.parameters.size()),
        uses_left_(graph.parameters.size()) {
    for (const Stage& stage : plan.stages) {
      const Group devices = stage.devices();
      for (int64_t node = stage.nodes.begin; node < stage.nodes.end; ++node) {
        for (const ParameterId id : graph.nodes[node].parameters) {
          Group joined;
          std::ranges::set_union(holders_[id], devices, std::back_inserter(joined));
          holders_[id] = std::move(joined);
          ++uses_left_[id];
        }
      }
    }
  }

  // Stages must come last first.
  void add(const Stage& stage) {
    const Group devices = stage.devices();
    // A bucket has one type of element, so there is one of each open.
    std::map<int, OpenBucket> open;
    std::map<int, Bucket> statistics;
    for (auto node = static_cast<NodeId>(stage.nodes.end); node-- > stage.nodes.begin;) {
      // A whole module may be one node. Its gradients come roughly in reverse, over several
      // buckets.
      std::vector<ParameterId> parameters = graph_.nodes[node].parameters;
      const bool is_module = parameters.size() > kMostInLayer;
      if (is_module) std::ranges::reverse(parameters);
      for (const ParameterId id : parameters) {
        if (is_module) close(open, devices, plan_.bucket_bytes);
        const Parameter& parameter = graph_.parameters[id];
        if (--uses_left_[id] > 0) continue;
        if (parameter.role == Parameter::Role::frozen) {
          comm_plan_.frozen.push_back({.parameters = {id}, .devices = holders_[id]});
        } else if (parameter.role == Parameter::Role::statistic) {
          statistics[parameter.element.code].parameters.push_back(id);
        } else if (plan_.pooling.residence(id) != Residence::whole) {
          sharded_.push_back(id);
        } else if (holders_[id] != devices) {  // tied to a stage on other devices
          push({.parameters = {id}, .devices = holders_[id]}, -1);
        } else {
          OpenBucket& bucket = open[parameter.element.code];
          bucket.parameters.push_back(id);
          bucket.bytes += parameter.bytes();
          bucket.final_at = node;
        }
      }
      close(open, devices, plan_.bucket_bytes);
    }
    close(open, devices, 0);
    for (const auto& [type, bucket] : statistics)
      comm_plan_.statistics.push_back({bucket.parameters, devices});
    for (const ParameterId id : std::exchange(sharded_, {}))
      comm_plan_.buckets.push_back({{id}, devices});
  }

 private:
  static constexpr size_t kMostInLayer = 8;

  struct OpenBucket {
    std::vector<ParameterId> parameters;
    int64_t bytes = 0;
    NodeId final_at = 0;
  };

  void close(std::map<int, OpenBucket>& open, const Group& devices, int64_t least_bytes) {
    std::erase_if(open, [&](const auto& entry) {
      const auto& [parameters, bytes, final_at] = entry.second;
      if (bytes >= least_bytes) push({parameters, devices}, plan_.overlap ? final_at : -1);
      return bytes >= least_bytes;
    });
  }

  void push(Bucket bucket, NodeId early_after) {
    const auto index = static_cast<int>(comm_plan_.buckets.size());
    comm_plan_.buckets.push_back(std::move(bucket));
    if (early_after < 0) {
      comm_plan_.late_buckets.push_back(index);
    } else {
      comm_plan_.early_buckets.emplace(early_after, index);
    }
  }

  const Graph& graph_;
  const Plan& plan_;
  CommPlan& comm_plan_;
  std::vector<Group> holders_;
  std::vector<int> uses_left_;
  std::vector<ParameterId> sharded_;
};

}  // namespace

CommPlan make_comm_plan(const Graph& graph, const Plan& plan) {
  CommPlan comm_plan;
  trace_values(graph, plan, comm_plan);
  Bucketing bucketing(graph, plan, comm_plan);
  std::set<Group> groups{plan.devices()};
  for (size_t index = plan.stages.size(); index-- > 0;) {
    bucketing.add(plan.stages[index]);
    groups.insert(plan.stages[index].devices());
  }
  for (const Bucket& bucket : comm_plan.buckets) groups.insert(bucket.devices);
  comm_plan.groups.assign(groups.begin(), groups.end());
  return comm_plan;
}

}  // namespace abreast::engine
