// Vaswani and others (2017).

#include <ATen/ops/scaled_dot_product_attention.h>

#include "train/layers/activation.h"
#include "train/layers/layers.h"

namespace abreast::engine::layers {
namespace {

// The axes that attend are joined into one, so a projection is (batch, heads, positions, width).
ValueId project(LayerBuilder& layer, const std::string& name, ValueId input, int64_t heads,
                int64_t width) {
  const Shape shape = layer.shape(input);
  if (shape.size() < 2) throw layer.cannot_take({input});
  const bool has_bias = layer.settings().flag("use_bias", true);
  const auto weights =
      layer.weights({{name + "/kernel",
                      {shape.back(), heads, width},
                      "glorot_uniform",
                      true,
                      "kernel",
                      name + "_dense"},
                     {name + "/bias", {heads, width}, "zeros", has_bias, "bias", name + "_dense"}});
  const auto body = [=](const Tensors& x, const Tensors& w) {
    at::Tensor y = x[0].flatten(1, -2).matmul(w[0].flatten(1)).unflatten(-1, {heads, width});
    if (has_bias) y = y.add(w[1]);
    return y.transpose(1, 2).contiguous();
  };
  return layer.compute(body, {input}, weights, {heads, element_count(shape) / shape.back(), width});
}

// Each mask as a view that lines up with the scores: (batch, heads, queries, keys).
struct MaskViews {
  Shape scores;
  bool is_causal = false;
  LayerBuilder::Values values;
  std::vector<Shape> shapes;

  void add(LayerBuilder& layer, std::optional<ValueId> mask, const Shape& shape) {
    if (!mask) return;
    const auto fits = [](int64_t size, int64_t whole) { return size == 1 || size == whole; };
    if (!std::ranges::equal(shape, scores, fits) ||
        element_count(shape) != element_count(layer.shape(*mask))) {
      throw layer.error("it cannot take a mask of shape " + format_shape(layer.shape(*mask)));
    }
    values.push_back(*mask);
    shapes.push_back(shape);
  }

  LayerBuilder::Values after(LayerBuilder::Values inputs) const {
    inputs.insert(inputs.end(), values.begin(), values.end());
    return inputs;
  }

  // `x` begins with the query and the key, and ends with the masks. It is undefined if all is seen.
  at::Tensor hidden(const Tensors& x) const {
    at::Tensor result;
    if (is_causal) result = x[0].new_ones({x[0].size(2), x[1].size(2)}, at::kBool).triu(1);
    for (size_t i = 0; i < shapes.size(); ++i) {
      const at::Tensor more =
          x[x.size() - shapes.size() + i].reshape(batched(x[0].size(0), shapes[i])).eq(0);
      result = result.defined() ? result.logical_or(more) : more;
    }
    return result;
  }
};

ValueId emit_scores(LayerBuilder& layer, ValueId query, ValueId key, const MaskViews& masks) {
  // A query that may see nothing attends evenly, except where Keras 3 spells the softmax out.
  const bool zeroes_masked = !layer.use().for_keras_2;
  const auto body = [=](const Tensors& x, const Tensors&) {
    const at::Tensor scores = x[0].mul(1 / std::sqrt(x[0].size(-1))).matmul(x[1].mT());
    const at::Tensor hidden = masks.hidden(x);
    if (!hidden.defined()) return scores.softmax(-1);
    const at::Tensor attention = mask_scores(scores, hidden).softmax(-1);
    return zeroes_masked ? attention.masked_fill(hidden, 0) : attention;
  };
  return layer.compute(body, masks.after({query, key}), {}, masks.scores);
}

// A fused kernel would give zeros for a query that may see nothing. So that one sees all, and is
// itself made zero, which spreads its attention evenly.
ValueId emit_fused(LayerBuilder& layer, const LayerBuilder::Values& query_key_value,
                   const MaskViews& masks) {
  const auto body = [=](const Tensors& x, const Tensors&) {
    if (masks.shapes.empty())
      return at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, masks.is_causal);
    const at::Tensor hidden = masks.hidden(x).expand({-1, -1, -1, x[1].size(2)});
    const at::Tensor is_blind = hidden.all(-1, /*keepdim=*/true);
    return at::scaled_dot_product_attention(x[0].masked_fill(is_blind, 0), x[1], x[2],
                                            hidden.eq(is_blind));
  };
  return layer.compute(body, masks.after(query_key_value), {},
                       {masks.scores[0], masks.scores[1], layer.shape(query_key_value[2])[2]});
}

// It takes the values that the queries have mixed, or the scores and the values to mix.
ValueId emit_output(LayerBuilder& layer, const LayerBuilder::Values& inputs, Shape shape) {
  const ValueId value = inputs.back();
  Shape widths = layer.settings().sizes("output_shape");
  if (widths.empty()) widths = {shape.back()};
  shape.pop_back();
  shape.insert(shape.end(), widths.begin(), widths.end());
  Shape kernel{layer.shape(value)[0], layer.shape(value)[2]};
  kernel.insert(kernel.end(), widths.begin(), widths.end());
  const bool has_bias = layer.settings().flag("use_bias", true);
  const auto weights = layer.weights(
      {{"attention_output/kernel", kernel, "glorot_uniform", true, "kernel", "output_dense"},
       {"attention_output/bias", widths, "zeros", has_bias, "bias", "output_dense"}});
  const auto body = [=](const Tensors& x, const Tensors& w) {
    const at::Tensor mixed = (x.size() > 1 ? x[0].matmul(x[1]) : x[0]).transpose(1, 2).flatten(2);
    const at::Tensor y = mixed.matmul(w[0].flatten(0, 1).flatten(1)).view(batched(-1, shape));
    return has_bias ? y.add(w[1]) : y;
  };
  return layer.compute(body, inputs, weights, shape);
}

// The query, the value and the key, with their masks.
MaskedValues read_inputs(LayerBuilder& layer) {
  MaskedValues flows = layer.use().inputs;
  for (const char* name : {"value", "key"})
    std::ranges::copy(layer.keyword(name), back_inserter(flows));
  if (flows.size() == 2) flows.push_back({flows[1].value});
  if (flows.size() != 3) throw layer.error("it takes a query, a value, and perhaps a key");
  auto flow = flows.begin();
  for (const char* name : {"query_mask", "value_mask", "key_mask"}) {
    for (const MaskedValue& given : layer.keyword(name)) flow->mask = given.value;
    ++flow;
  }
  return flows;
}

ValueId multi_head_attention(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const MaskedValues inputs = read_inputs(layer);
  const Shape shape = layer.shape(inputs[0].value);
  const Shape axes = settings.sizes("attention_axes");
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    if (axes.size() + 1 != shape.size() || layer.axis(axes[i], shape) != i) {
      throw settings.unsupported("attention_axes");
    }
  }
  settings.allow_only("use_gate", {"false"});
  // Keras would apply it to each projection as well.
  if (settings.has("activity_regularizer")) throw settings.unsupported("activity_regularizer");
  const int64_t heads = settings.positive("num_heads");
  const int64_t key_width = settings.positive("key_dim");
  const ValueId query = project(layer, "query", inputs[0].value, heads, key_width);
  const ValueId key = project(layer, "key", inputs[2].value, heads, key_width);
  const ValueId value =
      project(layer, "value", inputs[1].value, heads,
              settings.has("value_dim") ? settings.positive("value_dim") : key_width);
  const int64_t keys = layer.shape(key)[1];
  if (layer.shape(value)[1] != keys) throw layer.cannot_take({inputs[1].value, inputs[2].value});

  MaskViews masks{{heads, layer.shape(query)[1], keys}, settings.flag("use_causal_mask", false)};
  masks.add(layer, inputs[0].mask, {1, layer.shape(query)[1], 1});
  masks.add(layer, inputs[1].mask, {1, 1, keys});
  masks.add(layer, inputs[2].mask, {1, 1, keys});
  for (const MaskedValue& given : layer.keyword("attention_mask")) {
    Shape view = layer.shape(given.value);
    while (view.size() < 3) view.insert(view.begin(), 1);
    masks.add(layer, given.value, view);
  }
  const double rate = settings.fraction("dropout", 0);
  const bool returns_scores = settings.flag("return_attention_scores", false);
  if (returns_scores && shape.size() > 2) throw settings.unsupported("return_attention_scores");
  layer.set_mask(inputs[0].mask);
  if (rate == 0 && !returns_scores)
    return emit_output(layer, {emit_fused(layer, {query, key, value}, masks)}, shape);
  const ValueId scores = emit_scores(layer, query, key, masks);
  if (returns_scores) layer.add_output({scores});
  return emit_output(layer, {emit_dropout(layer, scores, rate, masks.scores), value}, shape);
}

}  // namespace

Kinds attention() {
  return {
      {"MultiHeadAttention", multi_head_attention, Masks::keep,
       "It attends over all axes but the last. It is fused unless it has dropout or returns its "
       "scores. Not `use_gate`, `sliding_window` or "
       "`activity_regularizer`."}};
}

}  // namespace abreast::engine::layers
