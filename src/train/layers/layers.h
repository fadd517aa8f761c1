#pragma once

#include <array>

#include "train/layers/layer_builder.h"

// The built-in layers, each with Keras' options and arithmetic.
namespace abreast::engine {

// Whether the first output has the first input's mask, unless the layer sets another.
enum class Masks { drop, keep };

struct LayerKind {
  std::string class_name;
  std::function<ValueId(LayerBuilder&)> build;
  Masks masks = Masks::drop;
  std::string_view note;  // for the docs: where it falls short of Keras, or goes beyond
};

namespace layers {

using X = const at::Tensor&;
using Kinds = std::vector<LayerKind>;

// One for each file here.
Kinds activations();
Kinds attention();
Kinds augmentation();
Kinds batch_normalization();
Kinds convolutions();
Kinds dense();
Kinds embedding();
Kinds merges();
Kinds noise();
Kinds normalizations();
Kinds operations();
Kinds pooling();
Kinds recurrent();
Kinds reshaping();
Kinds resizing();
Kinds wrappers();

inline constexpr std::array kFamilies{
    activations, attention, augmentation,   batch_normalization, convolutions, dense,     embedding,
    merges,      noise,     normalizations, operations,          pooling,      recurrent, reshaping,
    resizing,    wrappers};

// Emits dropout of `input`. Where `mask_shape` has a 1, one draw serves that whole axis.
ValueId emit_dropout(LayerBuilder& layer, ValueId input, double rate, const Shape& mask_shape);

// Emits the only input in this shape, in which one size may be left open.
ValueId emit_reshape(LayerBuilder& layer, const Shape& target);

}  // namespace layers
}  // namespace abreast::engine
