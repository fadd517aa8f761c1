#include "core/plan/describe.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

void add_layers(const Graph& graph, Range nodes, std::vector<std::string>& layers) {
  for (int64_t id = nodes.begin; id < nodes.end; ++id) {
    for (const std::string& layer : graph.nodes[id].layers) {
      if (std::ranges::count(layers, layer) == 0) layers.push_back(layer);
    }
  }
}

}  // namespace

std::vector<std::string> layers_in(const Graph& graph, Range nodes) {
  std::vector<std::string> layers;
  add_layers(graph, nodes, layers);
  return layers;
}

std::vector<std::string> layers_on(const Graph& graph, const Plan& plan, int device) {
  std::vector<std::string> layers;
  for (const Stage& stage : plan.stages) {
    if (std::ranges::count(stage.replicas, device, &Replica::device) > 0) {
      add_layers(graph, stage.nodes, layers);
    }
  }
  return layers;
}

std::string describe_shares(const Stage& stage, const std::vector<std::string>& devices) {
  constexpr size_t kMostNamed = 8;
  if (stage.replicas.size() > kMostNamed) {
    const auto [least, most] = std::ranges::minmax(stage.replicas, {}, &Replica::share);
    return fmt::format("{}{} on each of {}", format_count(least.share),
                       least.share == most.share ? "" : " to " + format_count(most.share),
                       format_count(std::ssize(stage.replicas), "device"));
  }
  std::vector<std::string> parts;
  parts.reserve(stage.replicas.size());
  for (const Replica& replica : stage.replicas) {
    parts.push_back(fmt::format("{} on {}", format_count(replica.share), devices[replica.device]));
  }
  return fmt::format("{}", fmt::join(parts, " + "));
}

std::string describe_layerwise(const Graph& graph, const Plan& plan) {
  if (needs_whole_batch(graph, BatchNorm::local)) {
    return fmt::format(
        "the code of the {} needs all {} samples, so the micro-batches go layer by layer and wait "
        "in TMPDIR; a batch that needs no micro-batches is faster",
        graph.mixes_samples() ? "model" : "loss or of a metric", format_count(plan.batch_size));
  }
  return fmt::format(
      "batch normalisation needs all {} samples, so the micro-batches go layer by layer and wait "
      "in TMPDIR; --batch-norm local is faster, and normalises each on its own",
      format_count(plan.batch_size));
}

std::vector<std::string> describe_plan(const Graph& graph, const Plan& plan,
                                       const std::vector<std::string>& devices) {
  std::string head = "batch " + format_count(plan.batch_size);
  if (plan.micro_batches() > 1) {
    head += fmt::format(" in {} micro-batches of {}", format_count(plan.micro_batches()),
                        format_count(plan.micro_batch_size));
  }
  head += plan.stages.size() == 1 ? " = " + describe_shares(plan.stages[0], devices)
                                  : fmt::format(" through {} stages", plan.stages.size());
  if (plan.shard_optimizer) head += ", the optimizer's state sharded";
  std::vector lines{head};
  for (const Stage& stage : plan.stages) {
    if (plan.stages.size() == 1) break;
    const std::string& first = graph.nodes[stage.nodes.begin].name;
    const std::string& last = graph.nodes[stage.nodes.end - 1].name;
    lines.push_back(
        fmt::format("  {}: {}{}", first == last ? first : fmt::format("{} to {}", first, last),
                    describe_shares(stage, devices), stage.recompute ? ", recomputed" : ""));
  }
  return lines;
}

}  // namespace abreast::engine
