// What Keras records for arithmetic on tensors. Arguments that are not tensors arrive as the
// options
// "#0", "#1" and so on. Truth values are 0 and 1.

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include <nlohmann/json.hpp>

#include "train/layers/constant.h"
#include "train/layers/layer_registry.h"
#include "train/layers/layers.h"

namespace abreast::engine::layers {
namespace {

at::Tensor truth(X x) {
  return x.to(at::kFloat);
}

ValueId with_operands(LayerBuilder& layer, int count,
                      const std::function<at::Tensor(const Tensors&)>& body) {
  std::vector<std::optional<Constant>> constants(count);
  for (int i = 0; i < count; ++i) {
    const auto [shape, values] = layer.settings().numbers(fmt::format("#{}", i));
    if (!values.empty()) constants[i].emplace(shape, values);
  }
  const LayerBuilder::Values inputs = layer.inputs();
  const auto has_other_rank = [&](ValueId id) {
    return layer.shape(id).size() != layer.shape(inputs[0]).size();
  };
  if (std::ranges::count_if(constants, std::logical_not()) != std::ssize(inputs) ||
      std::ranges::any_of(inputs, has_other_rank)) {
    throw layer.cannot_take(inputs);
  }
  const auto with_constants = [=](const Tensors& x) {
    Tensors operands;
    operands.reserve(count);
    auto next = x.begin();
    for (const auto& constant : constants)
      operands.push_back(constant ? constant->beside(x[0]) : *next++);
    return body(operands);
  };
  return layer.combine(with_constants, inputs);
}

LayerKind unary(const char* name, at::Tensor (*body)(X)) {
  return {name, [=](LayerBuilder& layer) { return layer.map(body, layer.input()); }};
}

LayerKind binary(const char* name, at::Tensor (*body)(X, X)) {
  return {name, [=](LayerBuilder& layer) {
            return with_operands(layer, 2, [=](const Tensors& x) { return body(x[0], x[1]); });
          }};
}

Shape batch_axes(LayerBuilder& layer) {
  if (!layer.settings().has("axis")) throw layer.error("it would mix the samples of a batch");
  Shape axes = layer.axes(layer.shape(layer.input()));
  for (int64_t& axis : axes) ++axis;
  return axes;
}

LayerKind reduction(const char* name, at::Tensor (*body)(X, at::IntArrayRef, bool)) {
  return {name, [=](LayerBuilder& layer) {
            const bool keeps_axes = layer.settings().flag("keepdims", false);
            return layer.map(
                [=, axes = batch_axes(layer)](X x) { return body(x, axes, keeps_axes); },
                layer.input());
          }};
}

// The "axis" option, in a batch that has `more` axes than the first input.
int64_t batch_axis(LayerBuilder& layer, size_t more) {
  Shape shape = layer.shape(layer.inputs().front());
  shape.resize(shape.size() + more);
  return layer.axes(shape).front() + 1;
}

ValueId cast(LayerBuilder& layer) {
  Settings policy = layer.settings().nested("dtype", "float32");
  const std::string type = policy.text("name", policy.class_name());
  layer.settings().skip({"sparse", "ragged"});
  if (type == "bool") return layer.map([](X x) { return truth(x.ne(0)); }, layer.input());
  if (type == "int32" || type == "int64")
    return layer.map([](X x) { return x.detach().trunc(); }, layer.input());
  if (type != "float32") throw layer.settings().unsupported("dtype");
  return layer.input();
}

LayerKind filled(const char* name, double value) {
  return {name, [=](LayerBuilder& layer) {
            layer.settings().skip({"dtype"});
            return layer.map([=](X x) { return x.new_full(x.sizes(), value); }, layer.input());
          }};
}

ValueId clip(LayerBuilder& layer) {
  const double least = layer.settings().number("x_min");
  const double most = layer.settings().number("x_max");
  return layer.map([=](X x) { return x.clamp(least, most); }, layer.input());
}

ValueId reshape_op(LayerBuilder& layer) {
  const Shape shape = layer.settings().sizes("newshape");
  if (shape.empty() || shape.front() != kAnySize) throw layer.settings().unsupported("newshape");
  return emit_reshape(layer, {shape.begin() + 1, shape.end()});
}

ValueId broadcast(LayerBuilder& layer) {
  const Shape shape = layer.settings().sizes("shape");
  if (shape.size() != layer.shape(layer.input()).size() + 1)
    throw layer.settings().unsupported("shape");
  return layer.map([=](X x) { return x.expand(shape).contiguous(); }, layer.input());
}

// One entry of a subscript. It works on the axis that it is given, and returns the next.
using Subscript = std::function<int64_t(at::Tensor& x, int64_t axis)>;

Subscript read_subscript(LayerBuilder& layer, const Json& entry, int64_t taken_after) {
  if (entry.is_null())
    return [](at::Tensor& x, int64_t axis) { return x = x.unsqueeze(axis), axis + 1; };
  if (entry.is_number_integer()) {
    return [index = entry.get<int64_t>()](at::Tensor& x, int64_t axis) {
      return x = x.select(axis, index), axis;
    };
  }
  const std::string kind = text_field(entry, "class_name");
  if (kind == "__ellipsis__") return [=](at::Tensor& x, int64_t) { return x.dim() - taken_after; };
  if (kind != "__slice__")
    throw layer.error("only numbers, slices, None and ... may be subscripts");
  Settings slice(entry, "slice");
  const auto bound = [&](const char* key) {
    return slice.has(key) ? std::optional(slice.integer(key)) : std::nullopt;
  };
  return [start = bound("start"), stop = bound("stop"), step = slice.integer("step", 1)](
             at::Tensor& x, int64_t axis) {
    TORCH_CHECK(axis > 0 || (start.value_or(0) == 0 && !stop && step == 1), "a slice of the batch");
    // Counted from the other end, i is -1 - i.
    const auto mirrored = [](std::optional<int64_t> i) { return i ? std::optional(~*i) : i; };
    x = step > 0 ? x.slice(axis, start, stop, step)
                 : x.flip(axis).slice(axis, mirrored(start), mirrored(stop),
                                      -std::max(step, -INT64_MAX));
    return axis + 1;
  };
}

ValueId get_item(LayerBuilder& layer) {
  const Json* key = layer.settings().raw("#1");
  if (key == nullptr || !key->is_array()) throw layer.error("it would mix the samples of a batch");
  std::vector<Subscript> subscripts;
  for (auto entry = key->begin(); entry != key->end(); ++entry) {
    const auto taken_after =
        std::count_if(entry + 1, key->end(), [](const Json& e) { return !e.is_null(); });
    subscripts.push_back(read_subscript(layer, *entry, taken_after));
  }
  const auto select = [=](at::Tensor x) {
    int64_t axis = 0;
    for (const Subscript& subscript : subscripts) axis = subscript(x, axis);
    return x;
  };
  return layer.map(select, layer.input());
}

Kinds elementwise() {
  return {
      unary("Abs", [](X x) { return x.abs(); }),
      unary("Absolute", [](X x) { return x.abs(); }),
      unary("Cos", [](X x) { return x.cos(); }),
      unary("Exp", [](X x) { return x.exp(); }),
      unary("Log", [](X x) { return x.log(); }),
      unary("LogicalNot", [](X x) { return truth(x.eq(0)); }),
      unary("Negative", [](X x) { return x.neg(); }),
      unary("Relu", [](X x) { return x.relu(); }),
      unary("Rsqrt", [](X x) { return x.rsqrt(); }),
      unary("Sigmoid", [](X x) { return x.sigmoid(); }),
      unary("Silu", [](X x) { return at::silu(x); }),
      unary("Sin", [](X x) { return x.sin(); }),
      unary("Sqrt", [](X x) { return x.sqrt(); }),
      unary("Square", [](X x) { return x.square(); }),
      unary("Tanh", [](X x) { return x.tanh(); }),
      binary("Add", [](X a, X b) { return a.add(b); }),
      binary("Divide", [](X a, X b) { return a.div(b); }),
      binary("Equal", [](X a, X b) { return truth(a.eq(b)); }),
      binary("Greater", [](X a, X b) { return truth(a.gt(b)); }),
      binary("GreaterEqual", [](X a, X b) { return truth(a.ge(b)); }),
      binary("Less", [](X a, X b) { return truth(a.lt(b)); }),
      binary("LessEqual", [](X a, X b) { return truth(a.le(b)); }),
      binary("LogicalAnd", [](X a, X b) { return truth(a.logical_and(b)); }),
      binary("LogicalOr", [](X a, X b) { return truth(a.logical_or(b)); }),
      binary("Matmul", [](X a, X b) { return a.matmul(b); }),
      binary("Maximum", [](X a, X b) { return a.maximum(b); }),
      binary("Minimum", [](X a, X b) { return a.minimum(b); }),
      binary("Multiply", [](X a, X b) { return a.mul(b); }),
      binary("NotEqual", [](X a, X b) { return truth(a.ne(b)); }),
      binary("Power", [](X a, X b) { return a.pow(b); }),
      binary("Subtract", [](X a, X b) { return a.sub(b); }),
      binary("TrueDivide", [](X a, X b) { return a.div(b); }),
      filled("OnesLike", 1),
      filled("ZerosLike", 0),
      {"Cast", cast},
      {"Clip", clip},
      {"ConvertToTensor", cast},
      {"Gelu",
       [](LayerBuilder& layer) {
         const char* form = layer.settings().flag("approximate", true) ? "tanh" : "none";
         return layer.map([=](X x) { return at::gelu(x, form); }, layer.input());
       }},
      {"Where",
       [](LayerBuilder& layer) {
         return with_operands(layer, 3,
                              [](const Tensors& x) { return x[1].where(x[0].ne(0), x[2]); });
       }},
  };
}

Kinds along_axes() {
  using Axes = at::IntArrayRef;
  return {
      reduction("All", [](X x, Axes axes, bool keep) { return truth(x.ne(0)).amin(axes, keep); }),
      reduction("Any", [](X x, Axes axes, bool keep) { return truth(x.ne(0)).amax(axes, keep); }),
      reduction("Max", [](X x, Axes axes, bool keep) { return x.amax(axes, keep); }),
      reduction("Mean", [](X x, Axes axes, bool keep) { return x.mean(axes, keep); }),
      reduction("Min", [](X x, Axes axes, bool keep) { return x.amin(axes, keep); }),
      reduction("Squeeze", [](X x, Axes axes, bool) { return x.squeeze(axes); }),
      reduction("Sum", [](X x, Axes axes, bool keep) { return x.sum(axes, keep); }),
      {"BroadcastTo", broadcast},
      {"GetItem", get_item},
      {"Reshape", reshape_op},
      {"Concatenate",
       [](LayerBuilder& layer) {
         return layer.combine(
             [axis = batch_axis(layer, 0)](const Tensors& x) { return at::cat(x, axis); },
             layer.inputs());
       }},
      {"ExpandDims",
       [](LayerBuilder& layer) {
         if (layer.settings().sizes("axis").size() != 1) throw layer.settings().unsupported("axis");
         return layer.map([axis = batch_axis(layer, 1)](X x) { return x.unsqueeze(axis); },
                          layer.input());
       }},
      {"Softmax",
       [](LayerBuilder& layer) {
         const Shape axes = batch_axes(layer);
         return layer.map([=](X x) { return x.sub(x.logsumexp(axes, true)).exp(); }, layer.input());
       }},
      {"Stack",
       [](LayerBuilder& layer) {
         return layer.combine(
             [axis = batch_axis(layer, 1)](const Tensors& x) { return at::stack(x, axis); },
             layer.inputs());
       }},
      {"Transpose",
       [](LayerBuilder& layer) {
         return layer.map([axes = layer.settings().sizes("axes")](X x) { return x.permute(axes); },
                          layer.input());
       }},
  };
}

}  // namespace

Kinds operations() {
  Kinds kinds = elementwise();
  std::ranges::copy(along_axes(), std::back_inserter(kinds));
  for (LayerKind& kind : kinds) kind.class_name.insert(0, kOperationPrefix);
  return kinds;
}

}  // namespace abreast::engine::layers
