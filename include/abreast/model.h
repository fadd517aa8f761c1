#pragma once

#include <ATen/core/Tensor.h>
#include <abreast/arguments.h>

#include <functional>
#include <memory>

namespace abreast {

using Tensors = std::vector<at::Tensor>;

// A tensor in a model's graph. Its first axis is the batch.
struct Value {
  int id = -1;
};

// Any code on tensors, with the tensors that it keeps.
struct Module {
  std::function<Tensors(const Tensors& inputs, bool training)> forward;
  std::vector<std::pair<std::string, at::Tensor>> parameters;
  std::vector<std::pair<std::string, at::Tensor>> buffers;
};

// A graph of layers. Each may go on another device, so a large model needs many.
class ABREAST_PUBLIC Model {
 public:
  explicit Model(const std::string& name = "model");
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  // `shape` is that of one sample.
  Value input(const std::vector<int64_t>& shape, at::ScalarType type = at::kFloat);
  // An input whose first axis is time, and whose samples differ in length. No layer's result
  // depends on the padding. `most_steps` must be a multiple of the layers' strides together.
  Value sequence(int64_t most_steps, const std::vector<int64_t>& step_shape,
                 at::ScalarType type = at::kFloat);
  void output(Value value);
  // Text to save with the weights; see read_weights().
  void note(const std::string& topic, const std::string& text);

  // A built-in layer, under its Keras class and settings. Using a "name" again shares its weights.
  Value layer(const std::string& kind, const Arguments& settings, const std::vector<Value>& inputs);
  Value layer(const std::string& kind, const Arguments& settings, Value input) {
    return layer(kind, settings, std::vector{input});
  }

  std::vector<Value> module(const std::string& name, const Module& module,
                            const std::vector<Value>& inputs);

  // A torch::nn module, such as torch::nn::Linear(64, 10), whose forward() returns one tensor.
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
  // Of every weight, under the name that it is saved by, in the order in which they were added.
  std::vector<std::pair<std::string, std::vector<int64_t>>> weight_shapes() const;
  // Where a scope has put a layer, or "" if that is left to the planner.
  std::string device_of(const std::string& layer) const;

  struct Parts;
  Parts& parts() const { return *parts_; }

 private:
  std::unique_ptr<Parts> parts_;
};

// While it lives, the layers that are added to the model go on this device.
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
