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

std::vector<std::string> describe_pooling(const Graph& graph, const Pooling& pooling,
                                          const std::vector<std::string>& devices) {
  const auto weights_from = [&](Residence least) {
    int64_t bytes = 0;
    for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id)
      bytes += pooling.residence(id) >= least ? graph.parameters[id].bytes() : 0;
    return bytes;
  };
  std::vector<std::string> lines;
  if (pooling.fractions.size() > 1) {
    std::vector<std::string> parts;
    for (const int device : pooling.groups.front()) {
      parts.push_back(
          fmt::format("{:.0f}% on {}", 100 * pooling.fractions[parts.size()], devices[device]));
    }
    lines.push_back(
        fmt::format("  {} of the {} of weights are sharded: {}{}",
                    format_bytes(weights_from(Residence::sharded)),
                    format_bytes(weights_from(Residence::whole)), list_some(parts),
                    pooling.groups.size() > 1 ? "; each other host holds a replica of them" : ""));
  }
  if (const int64_t bytes = weights_from(Residence::state_on_host); bytes > 0) {
    const int64_t own = weights_from(Residence::on_host);
    lines.push_back(fmt::format(
        "  host memory holds the optimizer's state for {} of weights{}", format_bytes(bytes),
        own > 0 ? fmt::format(", and {} of the weights with their gradients", format_bytes(own))
                : ""));
  }
  if (const auto count = std::ssize(pooling.recomputed_blocks); count > 0)
    lines.push_back("  the backward pass recomputes " + format_count(count, "block"));
  return lines;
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
  std::vector<std::string> lines = describe_pooling(graph, plan.pooling, devices);
  lines.insert(lines.begin(), head);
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
