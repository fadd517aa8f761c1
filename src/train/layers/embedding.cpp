#include "train/layers/layers.h"

namespace abreast::engine {
namespace {

// Parameters: the table. Its gradient is added row by row, and never exists twice.
class Embedding final : public Operation {
 public:
  Embedding(int64_t rows, std::string owner) : rows_(rows), owner_(std::move(owner)) {}

  bool splits_by_columns() const override { return true; }
  std::optional<int64_t> index_limit() const override { return rows_; }

  Tensors forward(Call& call, const Tensors& inputs) const override {
    // The data is checked before training, but not what other layers make of it.
    if (inputs[0].is_cpu() &&
        !inputs[0].gt(-1).logical_and_(inputs[0].lt(rows_)).all().item<bool>()) {
      throw bad_input("{} was given an index outside 0 to {}", owner_, rows_ - 1);
    }
    const at::Tensor indices = inputs[0].flatten().to(at::kLong);
    if (call.backward_follows) call.saved = {indices};
    Shape shape = inputs[0].sizes().vec();
    shape.push_back(call.parameters[0].size(1));
    return {call.parameters[0].index_select(0, indices).view(shape)};
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    if (const at::Tensor& sum = call.gradients[0]; sum.defined()) {
      sum.index_add_(0, call.saved[0], output_gradients[0].reshape({-1, sum.size(1)}));
    }
    return Tensors(1);
  }

 private:
  int64_t rows_;
  std::string owner_;
};

ValueId build_embedding(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const int64_t rows = settings.positive("input_dim");
  // Indices travel as float32, which has every whole number only up to here.
  if (rows > 1 << 24) throw settings.unsupported("input_dim");
  if (settings.flag("mask_zero", false)) {
    layer.set_mask(
        layer.map([](const at::Tensor& x) { return x.ne(0).to(at::kFloat); }, layer.input()));
  }
  Shape shape = layer.shape(layer.input());
  shape.push_back(settings.positive("output_dim"));
  const auto table = layer.weights({{"embeddings", {rows, shape.back()}, "random_uniform"}});
  return layer.emit_with_lora(std::make_shared<Embedding>(rows, settings.owner()), table, shape);
}

}  // namespace

layers::Kinds layers::embedding() {
  return {{"Embedding", build_embedding, Masks::drop,
           "`mask_zero` makes a mask. Up to 2^24 rows, because indices travel as float32."}};
}

}  // namespace abreast::engine
