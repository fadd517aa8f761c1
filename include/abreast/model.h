#pragma once

#include <ATen/core/Tensor.h>
#include <abreast/arguments.h>

#include <functional>
#include <memory>

namespace abreast {

using Tensors = std::vector<at::Tensor>;

// Refers to a tensor in a model's graph. The tensor's first axis is the batch.
struct Value {
  int id = -1;
};

// Wraps any function on tensors, together with its parameters and buffers.
struct Module {
  std::function<Tensors(const Tensors& inputs, bool training)> forward;
  std::vector<std::pair<std::string, at::Tensor>> parameters;
  std::vector<std::pair<std::string, at::Tensor>> buffers;
  // `forward` is given the whole batch, as tensors whose rows lie on several devices. Set this if
  // it treats the samples apart and needs plain tensors, as it does if it reads their memory.
  bool is_per_sample = false;
};

// Builds a graph of layers. Abreast can split a model across devices only between layers and
// modules, so add a large model as many small ones.
class ABREAST_PUBLIC Model {
 public:
  explicit Model(const std::string& name = "model");
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  // Adds an input. `shape` is the shape of one sample, without the batch axis.
  Value input(const std::vector<int64_t>& shape, at::ScalarType type = at::kFloat);
  // Adds a variable-length input, whose samples have time as their first axis. Padding does not
  // affect any layer's result. `most_steps` is the maximum length, and must be a multiple of the
  // product of the layers' strides.
  Value sequence(int64_t most_steps, const std::vector<int64_t>& step_shape,
                 at::ScalarType type = at::kFloat);
  void output(Value value);
  // Stores text in the saved weights file, from which read_weights() returns it.
  void note(const std::string& topic, const std::string& text);

  // Adds a built-in layer, given its Keras class name and settings. Layers that have the same
  // "name" setting share their weights.
  Value layer(const std::string& kind, const Arguments& settings, const std::vector<Value>& inputs);
  Value layer(const std::string& kind, const Arguments& settings, Value input) {
    return layer(kind, settings, std::vector{input});
  }

  std::vector<Value> module(const std::string& name, const Module& module,
                            const std::vector<Value>& inputs);

  // Adds a torch::nn module, such as torch::nn::Linear(64, 10). Its forward() must return one
  // tensor.
  template <typename Holder, std::same_as<Value>... Values>
  Value module(const std::string& name, Holder holder, Values... inputs) {
    Module wrapped;
    for (const auto& item : holder->named_parameters())
      wrapped.parameters.emplace_back(item.key(), item.value());
    for (const auto& item : holder->named_buffers())
      wrapped.buffers.emplace_back(item.key(), item.value());
    wrapped.forward = [holder](const Tensors& x, bool training) mutable {
      if (holder->is_training() != training) holder->train(training);
      return [&]<size_t... I>(std::index_sequence<I...>) {
        return Tensors{holder->forward(x[I]...)};
      }(std::index_sequence_for<Values...>());
    };
    return module(name, wrapped, {inputs...}).front();
  }

  std::vector<int64_t> shape_of(Value value) const;
  // Returns the saved name and the shape of every weight, in the order that they were added.
  std::vector<std::pair<std::string, std::vector<int64_t>>> weight_shapes() const;
  // Returns the device that a DeviceScope gave the layer, or "" if the planner is to choose.
  std::string device_of(const std::string& layer) const;

  struct Parts;
  Parts& parts() const { return *parts_; }

 private:
  std::unique_ptr<Parts> parts_;
};

// Places on the given device all layers that are added to the model while this object exists.
class ABREAST_PUBLIC DeviceScope {
 public:
  DeviceScope(Model& model, const std::string& device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  Model::Parts& parts_;
  std::string outer_;
};

}  // namespace abreast
