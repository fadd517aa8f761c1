#include <ATen/ops/cat.h>

#include "train/layers/addition.h"
#include "train/layers/layers.h"

namespace abreast::engine::layers {
namespace {

using Merge = at::Tensor (*)(X, X);

// Keras lines up the last axes of each sample, so new axes go straight after the batch.
Tensors lined_up(Tensors inputs) {
  const int64_t rank = std::ranges::max(inputs, {}, &at::Tensor::dim).dim();
  for (at::Tensor& x : inputs) {
    while (x.dim() < rank) x = x.unsqueeze(1);
  }
  return inputs;
}

// The distinct masks of the inputs, and whether any has none.
std::pair<LayerBuilder::Values, bool> masks_of(const LayerBuilder& layer) {
  std::set<std::optional<ValueId>> distinct;
  for (const MaskedValue& input : layer.use().inputs) distinct.insert(input.mask);
  if (distinct.size() > 1 && layer.use().for_keras_2) {
    throw layer.error(
        "its inputs have different masks, which Keras 2 and Keras 3 merge differently");
  }
  const bool has_unmasked = distinct.erase(std::nullopt) > 0;
  LayerBuilder::Values masks(distinct.size());
  std::ranges::transform(distinct, masks.begin(), [](const auto& mask) { return *mask; });
  return {masks, has_unmasked};
}

at::Tensor fold(const Tensors& inputs, Merge merge) {
  const Tensors all = lined_up(inputs);
  at::Tensor result = all[0];
  for (X x : std::span(all).subspan(1)) result = merge(result, x);
  return result;
}

// A position counts if it does in any input.
std::optional<ValueId> merged_mask(const LayerBuilder& layer) {
  const auto [masks, has_unmasked] = masks_of(layer);
  if (has_unmasked) return std::nullopt;
  if (masks.size() == 1) return masks.front();
  return layer.combine(
      [](const Tensors& x) { return fold(x, [](X a, X b) { return a.maximum(b); }); }, masks);
}

ValueId merge_all(LayerBuilder& layer, const LayerBuilder::Values& inputs, Merge merge) {
  return layer.combine([=](const Tensors& x) { return fold(x, merge); }, inputs);
}

ValueId add(LayerBuilder& layer) {
  layer.set_mask(merged_mask(layer));
  const LayerBuilder::Values inputs = layer.inputs();
  if (inputs.size() == 2 && layer.shape(inputs[0]) == layer.shape(inputs[1]))
    return layer.emit(std::make_shared<Addition>(), inputs, {}, {layer.shape(inputs[0])})[0];
  return merge_all(layer, inputs, [](X a, X b) { return a.add(b); });
}

ValueId subtract(LayerBuilder& layer) {
  if (layer.inputs().size() != 2) throw layer.error("it takes 2 inputs");
  layer.set_mask(merged_mask(layer));
  return merge_all(layer, layer.inputs(), [](X a, X b) { return a.sub(b); });
}

ValueId average(LayerBuilder& layer) {
  return layer.map([count = std::ssize(layer.inputs())](X x) { return x.div(count); }, add(layer));
}

ValueId fill_padding(const LayerBuilder& layer, const MaskedValue& flow, double value) {
  if (!flow.mask || layer.use().for_keras_2) return flow.value;
  return layer.combine(
      [=](const Tensors& x) { return x[0].masked_fill(x[1].eq(0).unsqueeze(-1), value); },
      {flow.value, *flow.mask});
}

// Padding is left out, by giving it the value that changes nothing.
ValueId merge_unmasked(LayerBuilder& layer, double neutral, Merge merge) {
  LayerBuilder::Values inputs;
  for (const MaskedValue& input : layer.use().inputs)
    inputs.push_back(fill_padding(layer, input, neutral));
  const std::optional<ValueId> mask = merged_mask(layer);
  layer.set_mask(mask);
  const ValueId merged = merge_all(layer, inputs, merge);
  if (!mask || layer.use().for_keras_2) return merged;
  if (neutral == 1) return fill_padding(layer, {merged, mask}, 0);
  // Where all are padding, Keras keeps the first.
  return layer.combine([](const Tensors& x) { return x[0].where(x[1].ne(0).unsqueeze(-1), x[2]); },
                       {merged, *mask, layer.inputs().front()});
}

ValueId concatenate(LayerBuilder& layer) {
  const Shape first = layer.shape(layer.inputs().front());
  const int64_t axis = layer.axis(first) + 1;
  const auto join = [=](const Tensors& inputs) { return at::cat(inputs, axis); };
  const ValueId joined = layer.combine(join, layer.inputs());
  if (axis == std::ssize(first)) {
    layer.set_mask(merged_mask(layer));
  } else if (std::ranges::any_of(layer.use().inputs,
                                 [](const MaskedValue& in) { return in.mask.has_value(); })) {
    const auto all_count = [](X x) { return x.new_ones(x.sizes().slice(0, x.dim() - 1)); };
    LayerBuilder::Values masks;
    for (const auto& [value, mask] : layer.use().inputs) {
      masks.push_back(mask ? *mask : layer.map(all_count, value));
    }
    layer.set_mask(layer.combine(join, masks));
  }
  return joined;
}

ValueId dot(LayerBuilder& layer) {
  const LayerBuilder::Values inputs = layer.inputs();
  Shape axes = layer.settings().sizes("axes");
  if (inputs.size() != 2) throw layer.error("it takes 2 inputs");
  if (axes.empty() || axes.size() > 2) throw layer.settings().unsupported("axes");
  axes = {layer.axis(axes.front(), layer.shape(inputs[0])),
          layer.axis(axes.back(), layer.shape(inputs[1]))};
  const bool normalizes = layer.settings().flag("normalize", false);
  const auto product = [=](const Tensors& x) {
    Shape shape{x[0].size(0)};
    Tensors rows;
    for (const size_t i : {0, 1}) {
      at::Tensor moved = x[i].movedim(axes[i] + 1, -1);
      if (normalizes) moved = moved.div(moved.square().sum(-1, true).clamp_min(1e-14).sqrt());
      shape.insert(shape.end(), moved.sizes().begin() + 1, moved.sizes().end() - 1);
      rows.push_back(moved.unsqueeze(1).flatten(1, -2));
    }
    if (shape.size() == 1) shape.push_back(1);
    return rows[0].bmm(rows[1].mT()).reshape(shape);
  };
  return layer.combine(product, inputs);
}

}  // namespace

Kinds merges() {
  const auto unmasked = [](double neutral, Merge merge) {
    return [=](LayerBuilder& layer) { return merge_unmasked(layer, neutral, merge); };
  };
  return {
      {"Add", add, Masks::keep},
      {"Average", average, Masks::keep},
      {"Concatenate",
       [](LayerBuilder& layer) {
         layer.set_mask(std::nullopt);
         return concatenate(layer);
       },
       Masks::keep},
      {"Dot", dot},
      {"Maximum", unmasked(-INFINITY, [](X a, X b) { return a.maximum(b); }), Masks::keep},
      {"Minimum", unmasked(INFINITY, [](X a, X b) { return a.minimum(b); }), Masks::keep},
      {"Multiply", unmasked(1, [](X a, X b) { return a.mul(b); }), Masks::keep},
      {"Subtract", subtract, Masks::keep},
  };
}

}  // namespace abreast::engine::layers
