#include "train/layers/fusion.h"

#include "train/layers/activation.h"
#include "train/layers/addition.h"
#include "train/layers/batch_normalization.h"

namespace abreast::engine {
namespace {

void mark_fused(Node& node) {
  if (!node.recipe.empty()) node.recipe += " fused";
}

void pass_through(Node& node, ValueId value) {
  node.operation = std::make_shared<Identity>();
  node.inputs = {value};
  mark_fused(node);
}

class Fusion {
 public:
  explicit Fusion(Graph& graph)
      : graph_(graph), uses_(graph.use_counts()), makers_(graph.values.size(), -1) {
    for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
      for (const ValueId output : graph.nodes[id].outputs) makers_[output] = id;
    }
  }

  void try_rectifier(Node& rectifier, double leak) {
    Node* before = sole_source(rectifier.inputs[0]);
    if (before == nullptr) return;
    const bool is_sum = dynamic_cast<const Addition*>(before->operation.get()) != nullptr;
    if (is_sum ? fuse_sum(*before, leak) : fuse(rectifier.inputs[0], leak, std::nullopt))
      pass_through(rectifier, rectifier.inputs[0]);
  }

 private:
  // The node that makes a value, if only one reader needs it.
  Node* sole_source(ValueId value) const {
    return uses_[value] == 1 && makers_[value] >= 0 ? &graph_.nodes[makers_[value]] : nullptr;
  }

  bool fuse(ValueId normalised, double leak, std::optional<ValueId> residual) const {
    Node* norm = sole_source(normalised);
    if (norm == nullptr || !can_take_rectifier(*norm) || !take_rectifier(*norm, leak, residual))
      return false;
    mark_fused(*norm);
    if (residual && !norm->recipe.empty()) norm->recipe += " with a residual";
    return true;
  }

  // Two normalisations side by side gain more from sharing a collective.
  bool fuse_sum(Node& sum, double leak) const {
    const auto [residual, later] =
        std::ranges::minmax(sum.inputs, {}, [&](ValueId input) { return makers_[input]; });
    const NodeId first = makers_[residual];
    if (first >= 0 && first + 1 == makers_[later] && graph_.uses_batch(first)) return false;
    if (!fuse(later, leak, residual)) return false;
    pass_through(sum, later);
    return true;
  }

  Graph& graph_;
  std::vector<int> uses_;
  std::vector<NodeId> makers_;
};

}  // namespace

void fuse_rectifiers(Graph& graph) {
  Fusion fusion(graph);
  for (Node& node : graph.nodes) {
    const auto* activation = dynamic_cast<const ActivationNode*>(node.operation.get());
    if (activation != nullptr && activation->activation().leak.value_or(-1) >= 0)
      fusion.try_rectifier(node, *activation->activation().leak);
  }
}

}  // namespace abreast::engine
