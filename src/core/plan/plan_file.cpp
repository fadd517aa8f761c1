#include "core/plan/plan_file.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/plan/describe.h"

namespace abreast::engine {
namespace {

constexpr std::array<std::string_view, 4> kResidences{"whole", "sharded", "state_on_host",
                                                      "on_host"};

Json pooling_json(const Pooling& pooling) {
  Json residences = Json::array();
  for (const Residence residence : pooling.residences)
    residences.push_back(kResidences[static_cast<size_t>(residence)]);
  return {{"residences", residences},
          {"groups", pooling.groups},
          {"fractions", pooling.fractions},
          {"piece_bytes", pooling.piece_bytes},
          {"window_bytes", pooling.window_bytes},
          {"state_copies", pooling.state_copies},
          {"recomputed_blocks", pooling.recomputed_blocks}};
}

std::vector<int> read_numbers(const Field& list) {
  std::vector<int> numbers;
  for (const Field& item : list.items()) numbers.push_back(static_cast<int>(item.integer(0)));
  return numbers;
}

Pooling read_pooling(const Field& field) {
  field.with_keys({"residences", "groups", "fractions", "piece_bytes", "window_bytes",
                   "state_copies", "recomputed_blocks"});
  Pooling pooling{.piece_bytes = field["piece_bytes"].integer(1, INT64_MAX),
                  .window_bytes = field["window_bytes"].integer(1, INT64_MAX),
                  .state_copies = static_cast<int>(field["state_copies"].integer(0)),
                  .recomputed_blocks = read_numbers(field["recomputed_blocks"])};
  for (const Field& item : field["residences"].items()) {
    const auto* const found = std::ranges::find(kResidences, item.text());
    if (found == kResidences.end())
      throw item.error(fmt::format("must be one of {}", fmt::join(kResidences, ", ")));
    pooling.residences.push_back(static_cast<Residence>(found - kResidences.begin()));
  }
  for (const Field& group : field["groups"].items()) pooling.groups.push_back(read_numbers(group));
  for (const Field& item : field["fractions"].items()) pooling.fractions.push_back(item.amount());
  return pooling;
}

}  // namespace

Json rewrites_json(const Rewrites& rewrites) {
  Json json{{"kept_apart", rewrites.kept_apart}, {"splits", rewrites.splits}};
  if (rewrites.traced) json["traced"] = true;
  return json;
}

Rewrites read_rewrites(const Field& file) {
  Rewrites rewrites;
  if (!file.has("rewrites")) return rewrites;
  const Field field = file["rewrites"].with_keys({"kept_apart", "splits", "traced"});
  rewrites.traced = field.has("traced") && field["traced"].flag();
  for (const Field& layer : field["kept_apart"].items())
    rewrites.kept_apart.push_back(layer.text());
  for (const auto& [layer, parts] : field["splits"].entries()) {
    rewrites.splits[layer] = static_cast<int>(parts.integer(2));
  }
  return rewrites;
}

StoredPlan store_plan(Plan plan, const Rewrites& rewrites, const Profile& profile) {
  std::vector<std::string> names = device_names(profile);
  if (profile.devices[plan.devices().front()].is_all_cores) {
    for (Stage& stage : plan.stages) stage.replicas.front().device = 0;
    names = {names.back()};
  } else if (profile.devices.back().is_all_cores) {
    names.pop_back();
  }
  return {rewrites, std::move(plan), std::move(names)};
}

Json plan_json(const StoredPlan& stored, const Graph& graph) {
  const Plan& plan = stored.plan;
  Json stages = Json::array();
  for (const Stage& stage : plan.stages) {
    Json entry{{"layers", layers_in(graph, stage.nodes)}, {"recompute", stage.recompute}};
    for (int64_t node = stage.nodes.begin; node < stage.nodes.end; ++node) {
      entry["nodes"].push_back(graph.nodes[node].name);
    }
    for (const Replica& replica : stage.replicas) {
      entry["replicas"].push_back({{"device", replica.device}, {"share", replica.share}});
    }
    stages.push_back(entry);
  }
  Json json{{"format", kPlanFormat},
            {"devices", stored.devices},
            {"batch_size", plan.batch_size},
            {"micro_batch_size", plan.micro_batch_size},
            {"batch_norm", plan.batch_norm == BatchNorm::global ? "global" : "local"},
            {"shard_optimizer", plan.shard_optimizer},
            {"eager", plan.eager},
            {"overlap", plan.overlap},
            {"bucket_bytes", plan.bucket_bytes},
            {"rewrites", rewrites_json(stored.rewrites)},
            {"stages", stages}};
  if (plan.defers_weight_gradients) json["defers_weight_gradients"] = true;
  if (plan.pooling != Pooling()) json["pooling"] = pooling_json(plan.pooling);
  return json;
}

std::string plan_text(const StoredPlan& stored, const Graph& graph) {
  return to_pretty(plan_json(stored, graph));
}

PlanFile read_plan(std::string_view text, const std::string& name) {
  const Json json = parse_json(text, name);
  const Field file(json, name);
  file.check_format(kPlanFormat);
  // The last line is what `abreast plan --json` adds for the reader.
  file.with_keys({"format", "devices", "batch_size", "micro_batch_size", "batch_norm", "stages",
                  "shard_optimizer", "eager", "overlap", "bucket_bytes", "rewrites", "pooling",
                  "defers_weight_gradients",  //
                  "kind", "predicted", "rejected", "idle", "advice"});
  const std::string batch_norm = file["batch_norm"].text();
  if (batch_norm != "global" && batch_norm != "local") {
    throw file["batch_norm"].error("must be global or local");
  }
  PlanFile read;
  read.stored.rewrites = read_rewrites(file);
  read.stored.plan = {.batch_size = file["batch_size"].integer(1),
                      .micro_batch_size = file["micro_batch_size"].integer(1),
                      .eager = file["eager"].flag(),
                      .shard_optimizer = file["shard_optimizer"].flag(),
                      .batch_norm = batch_norm == "global" ? BatchNorm::global : BatchNorm::local,
                      .bucket_bytes = file["bucket_bytes"].integer(1),
                      .overlap = file["overlap"].flag()};
  read.stored.plan.defers_weight_gradients =
      file.has("defers_weight_gradients") && file["defers_weight_gradients"].flag();
  if (file.has("pooling")) read.stored.plan.pooling = read_pooling(file["pooling"]);
  for (const Field& device : file["devices"].items()) read.stored.devices.push_back(device.text());
  for (const Field& entry : file["stages"].items()) {
    entry.with_keys({"layers", "recompute", "nodes", "replicas"});
    Stage stage{.nodes = {.begin = std::ssize(read.nodes)}, .recompute = entry["recompute"].flag()};
    for (const Field& node : entry["nodes"].items()) read.nodes.push_back(node.text());
    stage.nodes.end = std::ssize(read.nodes);
    for (const Field& replica : entry["replicas"].items()) {
      replica.with_keys({"device", "share"});
      stage.replicas.push_back({.device = static_cast<int>(replica["device"].integer(0)),
                                .share = replica["share"].integer(0)});
    }
    read.stored.plan.stages.push_back(stage);
  }
  return read;
}

void PlanFile::check(const Graph& graph, const std::string& name) const try {
  const auto [theirs, ours] = std::ranges::mismatch(nodes, graph.nodes, {}, {}, &Node::name);
  if (theirs != nodes.end() || ours != graph.nodes.end()) {
    throw bad_input("it has {} where the model has {}",
                    theirs == nodes.end() ? "nothing" : fmt::format("'{}'", *theirs),
                    ours == graph.nodes.end() ? "nothing" : fmt::format("'{}'", ours->name));
  }
  check_plan(stored.plan, graph, static_cast<int>(stored.devices.size()));
} catch (const Error& error) {
  throw bad_input("{} is not a plan for this job: {}", name, error.what());
}

}  // namespace abreast::engine
