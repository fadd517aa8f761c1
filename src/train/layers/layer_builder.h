#pragma once

#include <functional>
#include <set>

#include "core/graph/settings.h"
#include "runtime/executor/function.h"
#include "train/layers/assembly.h"

namespace abreast::engine {

struct WeightSpec {
  std::string name;
  Shape shape;
  std::string start = "zeros";  // its initializer, unless an option names another
  bool is_present = true;
  // How its options begin, if not with its name: "recurrent" for recurrent_initializer,
  // recurrent_regularizer and recurrent_constraint.
  std::string options;
  std::string holder;  // the part of the layer that has it, such as "cell"
  Parameter::Role role = Parameter::Role::trainable;
};

// What a built-in layer sees while it adds itself to a graph: it reads its options, declares its
// weights in Keras' order, and emits one or more nodes.
class LayerBuilder {
 public:
  using Values = std::vector<ValueId>;
  using Weights = std::vector<ParameterId>;

  LayerBuilder(Assembly& assembly, LayerUse use, Settings& settings);

  Settings& settings() const { return settings_; }
  const LayerUse& use() const { return use_; }
  Graph& graph() const { return assembly_.graph; }
  Shape shape(ValueId value) const { return graph().values[value]; }

  Values inputs() const;
  // The only input, which must have at least this many axes besides the batch.
  ValueId input(size_t least_rank = 0) const;
  std::optional<ValueId> mask() const { return use_.inputs.front().mask; }
  // The tensors that it was called with under a name. Those that nobody asks for are refused.
  MaskedValues keyword(const std::string& name);

  // An axis as Keras counts it, as an index into a sample's shape.
  int64_t axis(int64_t given, const Shape& shape) const;
  // The same for the "axis" option, or each in it.
  int64_t axis(const Shape& shape) const { return axis(settings_.integer("axis", -1), shape); }
  Shape axes(const Shape& shape) const;

  // Distinct for each use of each layer.
  RandomKey random_key() const;

  // Returns those that are present.
  Weights weights(std::initializer_list<WeightSpec> specs);
  // What a stateful layer carries from batch to batch: this many values for each sample.
  ParameterId state(int index, int64_t size);

  // As emit() of its only input, but the first weight gets LoRA's factors if the layer's options
  // say so.
  ValueId emit_with_lora(std::shared_ptr<Operation> operation, Weights weights,
                         const Shape& output);
  Values emit(std::shared_ptr<Operation> operation, Values inputs, Weights weights,
              const std::vector<Shape>& outputs) const;
  // Nodes that autograd differentiates. Without weights, the shape follows from the function.
  ValueId compute(std::function<at::Tensor(const Tensors& x, const Tensors& w)> body, Values inputs,
                  Weights weights, const Shape& output) const;
  ValueId combine(std::function<at::Tensor(const Tensors&)> body, const Values& inputs) const;
  ValueId map(std::function<at::Tensor(const at::Tensor&)> body, ValueId input) const;

  // Adds a layer inside this one, which Keras keeps as `holder`.
  MaskedValues wrap(const Json& inner, const std::string& holder, MaskedValues inputs,
                    std::map<std::string, MaskedValues> keywords = {}) const;

  // The first output is what the layer's function returns.
  void set_mask(std::optional<ValueId> mask) { outputs_.front().mask = mask; }
  void add_output(MaskedValue output) { outputs_.push_back(output); }
  void penalize(ValueId value, Regularizer regularizer) const;
  MaskedValues finish(ValueId first_output);

  Error error(const std::string& problem) const;
  Error cannot_take(const Values& values) const;

 private:
  ParameterId declare(const Parameter& parameter, const std::string& path, Parameter::Role role,
                      bool is_saved_by_keras = true);

  Assembly& assembly_;
  LayerUse use_;
  Settings& settings_;
  bool is_marked_trainable_;
  size_t first_node_;
  std::map<std::string, int> held_;  // how many weights each holder has
  MaskedValues outputs_{1};
};

}  // namespace abreast::engine
