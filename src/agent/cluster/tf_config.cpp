#include "agent/cluster/tf_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/fields.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

Error sparse(const Field& field) {
  return field.error("names no other worker, so they cannot be counted")
      .with_hint("remove enableDynamicWorker from the TFJob");
}

// A list, or a map from index to address.
std::map<int, Endpoint> read_tasks(const Field& field, bool is_map) {
  std::vector<std::pair<std::string, Field>> entries;
  if (is_map) {
    entries = field.entries();
    if (entries.size() == 1) throw sparse(field);
  } else {
    for (const Field& item : field.items()) {
      entries.emplace_back(std::to_string(entries.size()), item);
    }
  }
  std::map<int, Endpoint> tasks;
  for (const auto& [key, item] : entries) {
    const std::optional<int> index = parse_number<int>(key);
    const std::optional<Endpoint> endpoint = parse_endpoint(item.text());
    if (!index) throw item.error("must have a number as its key");
    if (!endpoint) throw item.error(fmt::format("must be HOST:PORT, not '{}'", item.text()));
    tasks[*index] = *endpoint;
  }
  return tasks;
}

}  // namespace

Cluster read_tf_config(std::string_view text) {
  const Json json = parse_json(text, "TF_CONFIG");
  const Field config(json, "TF_CONFIG");
  config.with_keys({"cluster", "sparseCluster", "task", "environment", "rpc_layer", "job",
                    "session_master", "evaluation_master", "service", "trial"});
  if (config.has("sparseCluster")) throw sparse(config["sparseCluster"]);
  if (config.entries().empty()) return {};
  const Field listed =
      config["cluster"].with_keys({"chief", "master", "worker", "ps", "evaluator"});
  if (listed.entries().empty()) return {};

  const Field task = config["task"];
  const std::string type = task["type"].text();
  Cluster cluster{.launcher = "TF_CONFIG", .rank = -1, .size = 0};
  if (type == "ps" || type == "evaluator") {
    cluster.bystander = type == "ps" ? "the workers hold the weights, so a ps task has no work"
                                     : "the workers validate, so an evaluator task has no work";
    return cluster;
  }
  if (type != "chief" && type != "master" && type != "worker") {
    throw task["type"].error(
        fmt::format("must be chief, master, worker, ps or evaluator, not '{}'", type));
  }
  const int64_t index = task["index"].integer(0);
  for (const std::string kind : {"chief", "master", "worker"}) {
    if (!listed.has(kind)) continue;
    const auto tasks = read_tasks(listed[kind], json["cluster"][kind].is_object());
    if (kind != "worker" && cluster.size + tasks.size() > 1) {
      throw listed[kind].error("makes a second chief, and there can be only one");
    }
    for (const auto& [number, endpoint] : tasks) {
      if (cluster.size == 0) cluster.coordinator = {endpoint};
      if (kind == type && number == index) cluster.rank = cluster.size;
      cluster.task_names.push_back(fmt::format("{} {} ({})", kind, number, endpoint.text()));
      ++cluster.size;
    }
  }
  if (cluster.rank < 0) {
    throw task["index"].error(fmt::format("is {}, but cluster.{} has no such task", index, type));
  }
  cluster.job = digest(fmt::format("{}", cluster.task_names)).substr(0, 12);
  return cluster;
}

}  // namespace abreast::engine
