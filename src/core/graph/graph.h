#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/shape.h"
#include "core/graph/precision.h"

namespace abreast::engine {

// What a node computes. The graph only carries it; see runtime/executor/operation.h.
class Operation;

// Indices into a graph's lists.
using ValueId = int;
using NodeId = int;
using ParameterId = int;

struct Initializer {
  enum class Distribution { constant, uniform, normal, truncated_normal, orthogonal, unknown };

  Distribution distribution = Distribution::constant;
  double center = 0;
  double scale = 0;             // half the width, the standard deviation, or the gain
  std::optional<int64_t> seed;  // replaces the run's seed and the parameter's name
  Range ones;  // of a vector: elements that start at 1 instead, as an LSTM's forget gates do
};

// Adds l1 |x| + l2 x^2 to the loss, for each x.
struct Regularizer {
  double l1 = 0;
  double l2 = 0;

  bool operator==(const Regularizer&) const = default;
};

// What is done to a parameter after each update.
struct Constraint {
  enum class Kind { none, non_negative, norm };
  Kind kind = Kind::none;
  // Norms over these axes go this fraction of the way into the interval.
  Shape axes;
  double least = 0;
  double most = 0;
  double rate = 1;
};

// What a value or a parameter is made of. Built-in layers work on float32 alone.
struct Element {
  int code = 6;  // LibTorch's number for the type
  int bytes = 4;
  bool is_real = true;  // and so can have a gradient

  bool operator==(const Element&) const = default;
};

// A named array in its logical layout, which is Keras' for built-in layers.
struct Parameter {
  enum class Role {
    trainable,
    statistic,  // moved by the forward pass, as batch normalisation's averages are
    frozen,
  };

  std::string name;  // "gru_1/kernel"
  Shape shape;
  Role role = Role::trainable;
  Initializer initializer;
  Regularizer regularizer;
  Constraint constraint;

  // Set if it is some columns, along the last axis, of a parameter that was too large for a device.
  struct Part {
    ParameterId whole = 0;
    Range columns;
  };
  std::optional<Part> part;
  bool decays = true;      // if the optimizer has weight decay
  bool is_buffer = false;  // a module's, which its code may change on each replica apart
  bool may_thaw = false;   // it is frozen, but the user's loop has given it to an optimizer
  Element element;
  // A statistic with a row for each position of a batch, which is carried to the next batch.
  bool is_carried = false;

  int64_t bytes() const { return element_count(shape) * element.bytes; }
};

// What a user's code sends between the devices in one step, as a trial has shown.
struct Traffic {
  int64_t collectives = 0;  // if there are any, the code mixes the samples of a batch
  double sample_bytes = 0;  // for each sample of the batch
};

// What the planner and the executor must know of a graph's loss and metrics.
struct LossTraits {
  bool is_user_code = false;
  bool takes_all_labels = false;     // rather than those of its own samples, where that helps
  bool takes_plain_tensors = false;  // so it must be given the whole batch's outputs
  Traffic traffic;
};

struct Node {
  std::string name;                 // unique in the graph; add_node() sees to that
  std::vector<std::string> layers;  // the user's layers that it stands for; several once fused
  std::shared_ptr<Operation> operation;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::vector<ParameterId> parameters;  // other nodes may use the same ones
  // Nodes with the same recipe and shapes cost the same. Empty if nothing is known of it.
  std::string recipe;
  Precision precision = Precision::fp32;
  Traffic traffic;
  bool can_defer = false;  // its weights' gradients may be computed after its inputs'
};

// The values whose first axis is time, if batches may differ in length. They are declared for the
// longest batch, and shrink in proportion. The graph's last input is then the mask of real steps.
struct Sequences {
  int64_t most_steps = 0;
  int64_t multiple = 1;  // of which a batch's length must be one, for all their sizes to be whole
  std::set<ValueId> values;
};

// Nodes in topological order, and the values that flow between them.
struct Graph {
  std::vector<Shape> values;            // the shape of one sample: no batch axis
  std::map<ValueId, Element> elements;  // of those that may not be float32
  std::vector<Parameter> parameters;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  Sequences sequences;
  LossTraits loss;
  bool has_half_gradients = false;  // as they travel between replicas: bfloat16

  ValueId add_input(Shape shape);
  // Returns the existing parameter if one has this name, which is how weights are tied.
  ParameterId add_parameter(Parameter parameter);
  // Gives the node one output for each shape, and returns them.
  std::vector<ValueId> add_node(Node node, const std::vector<Shape>& output_shapes);

  // How often each value is read, by nodes and as an output.
  std::vector<int> use_counts() const;
  // Whether each value depends on a trainable parameter.
  std::vector<bool> values_needing_gradients() const;
  bool has_gradient(NodeId id, const std::vector<bool>& needing_gradients) const;
  // Whether, in training, a node must see the whole batch before it can give any sample's result.
  bool uses_batch(int64_t id) const;
  // Whether any node's code does.
  bool mixes_samples() const;
  // The end of the run of nodes from `first` that all take the batch's statistics, and need nothing
  // of each other. One collective can serve them all. It is `first` + 1 for any other node.
  int64_t side_by_side(int64_t first, int64_t limit) const;
  // Throws unless every carried parameter has this many rows.
  void check_batch_size(int64_t size) const;
  Element element(ValueId value) const;
  // In a batch of this length; 0 stands for the longest.
  Shape shape_at(ValueId value, int64_t length) const;
  bool needs_loss_scale() const;
  int64_t weight_count() const;
  int64_t sample_bytes(ValueId value) const;
  // The parameters that hold this one's values: itself, or the parts that it was split into.
  std::vector<ParameterId> parts_of(ParameterId id) const;
};

}  // namespace abreast::engine
