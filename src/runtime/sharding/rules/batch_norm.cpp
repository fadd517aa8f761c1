// Batch normalisation takes one collective in each direction. Its second derivative is autograd's
// own formula, which needs no rule.

#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "runtime/comm/moments.h"
#include "runtime/comm/sync_batch_norm.h"
#include "runtime/device/channels.h"
#include "runtime/device/transfers.h"
#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {
namespace {

constexpr std::string_view kBatchNorm = "batch_norm";

at::Tensor whole_argument(const OpCall& call, std::string_view name) {
  return call[name].isTensor() ? whole(call[name].toTensor(), kBatchNorm) : at::Tensor();
}

// cuDNN's backward pass has no such argument, since it is only for training.
bool uses_batch(const OpCall& call) {
  const c10::IValue& flag = call.find("train") ? call["train"] : call["training"];
  return flag.isNone() || flag.toBool();
}

// The passes over one rank's rows, of which there must be some. They are our own for dense float32
// on a CPU. In LibTorch's, the vectors are float32 if the rows are in half precision.
class ChannelPasses {
 public:
  explicit ChannelPasses(const at::Tensor& rows)
      : rows_(rows),
        is_last_(!rows.is_contiguous()),
        are_ours_(rows.is_cpu() && rows.scalar_type() == at::kFloat &&
                  (rows.is_contiguous() || rows.movedim(1, -1).is_contiguous())) {}

  at::Tensor moments() const {
    if (are_ours_) return channel_moments(folded(rows_), {});
    const at::Tensor averages = at::zeros({2, rows_.size(1)}, statistic_options(rows_));
    const auto [mean, variance] = at::batch_norm_update_stats(rows_, averages[0], averages[1], 0);
    const int64_t count = rows_.numel() / rows_.size(1);
    return at::stack({mean.new_full(mean.sizes(), count), mean, variance.mul(count)});
  }

  // Two rows: the sums of dy times the normalised input, and of dy.
  at::Tensor gradient_sums(const at::Tensor& dy, const at::Tensor& mean,
                           const at::Tensor& inverse) const {
    if (are_ours_) {
      const at::Tensor sums = channel_sums({folded(dy)}, {folded(rows_), mean});
      return at::stack({sums[1].mul(inverse), sums[0]});
    }
    const auto [none, products, totals] = at::native_batch_norm_backward(
        dy, rows_, inverse, {}, {}, mean, inverse, true, 0, {false, true, true});
    return at::stack({products, totals});
  }

  // (rows - mean) * slope + shift, plus dy * factor if those are defined.
  at::Tensor map(const at::Tensor& mean, const at::Tensor& slope, const at::Tensor& shift,
                 const at::Tensor& dy = {}, const at::Tensor& factor = {}) const {
    if (are_ours_) {
      const at::Tensor result = map_gradient({folded(rows_), mean}, slope, shift,
                                             dy.defined() ? folded(dy) : dy, factor, {});
      return is_last_ ? result.view(rows_.movedim(1, -1).sizes()).movedim(-1, 1)
                      : result.view(rows_.sizes());
    }
    const at::Tensor ones = mean.new_ones(mean.sizes());
    at::Tensor result =
        std::get<0>(at::native_batch_norm(rows_, slope, shift, mean, ones, false, 0, 0));
    if (!dy.defined()) return result;
    c10::DimVector along_channels(rows_.dim(), 1);
    along_channels[1] = -1;
    return result.addcmul_(dy, factor.view(along_channels));
  }

 private:
  at::Tensor folded(const at::Tensor& x) const {
    return is_last_ ? x.movedim(1, -1).reshape({-1, x.size(1), 1})
                    : x.reshape({x.size(0), x.size(1), -1});
  }

  const at::Tensor& rows_;
  bool is_last_;  // the channels are, in memory
  bool are_ours_;
};

// A rank with no rows has no result to take the layout from, so all take the input's.
at::Tensor laid_out_as(const at::Tensor& x, const Placement& placement, const at::Tensor& rows) {
  const c10::MemoryFormat format = x.suggest_memory_format();
  const at::Tensor model = at::empty(x.sizes(), at::TensorOptions(at::kMeta), format);
  return from_local(rows, placement, model.strides());
}

void move_average(const at::Tensor& average, const at::Tensor& value, double momentum) {
  if (average.defined()) average.lerp_(value.to(average.scalar_type()), momentum);
}

// What a call says of the layer, and this rank's rows of its input.
struct Normalization {
  at::Tensor rows;
  at::Tensor weight;
  double count;  // of the whole batch's values in a channel
  const Mesh& mesh;

  Normalization(const OpCall& call, const at::Tensor& x, const Placement& placement)
      : rows(local_rows(x, placement, kBatchNorm)),
        weight(whole_argument(call, "weight")),
        count(static_cast<double>(x.numel()) / static_cast<double>(x.size(1))),
        mesh(placement.partition->mesh()) {
    if (rows.is_cuda()) rows = rows.contiguous(x.suggest_memory_format());
  }

  bool has_rows() const { return rows.numel() > 0; }
  bool uses_gpu_kernels() const { return can_use_gpu_kernels(rows.device(), mesh.group); }
  at::Tensor zero_rows(int64_t size) const {
    return at::zeros({size, rows.size(1)}, statistic_options(rows));
  }
};

// The output, the mean and the inverse of the deviation.
using Normalized = std::array<at::Tensor, 3>;

Normalized normalize_in_passes(const Normalization& layer, const at::Tensor& bias, double epsilon,
                               const RunningStatistics& running) {
  const ChannelPasses passes(layer.rows);
  MeshCommunicator group = layer.mesh.communicator(kBatchNorm);
  const Moments batch =
      merge_moments(gather_rows(&group, layer.has_rows() ? passes.moments() : layer.zero_rows(3)));
  move_average(running.mean, batch.mean, running.momentum);
  move_average(running.variance, batch.variance.mul(layer.count / (layer.count - 1)),
               running.momentum);
  const at::Tensor inverse = batch.variance.add(epsilon).rsqrt_();
  if (!layer.has_rows()) return {layer.rows, batch.mean, inverse};
  return {passes.map(batch.mean, layer.weight.defined() ? inverse.mul(layer.weight) : inverse,
                     bias.defined() ? bias.to(inverse.options()) : bias),
          batch.mean, inverse};
}

Normalized normalize_on_gpu(const Normalization& layer, const at::Tensor& bias, double epsilon,
                            const RunningStatistics& running) {
  MeshCommunicator group = layer.mesh.communicator(kBatchNorm);
  const auto [mean, inverse, counts] = merge_statistics(
      gather_rows(&group, statistics_message(layer.rows, epsilon)), epsilon, running);
  if (!layer.has_rows()) return {layer.rows, mean, inverse};
  return {at::batch_norm_elemt(layer.rows, layer.weight, bias, mean, inverse, epsilon), mean,
          inverse};
}

std::optional<Results> normalize(const OpCall& call) {
  if (call.lead != 0 || !call.placement || call.axis() == 1 || !uses_batch(call))
    return std::nullopt;
  const at::Tensor& x = call.tensor;
  const RunningStatistics running{whole_argument(call, "running_mean"),
                                  whole_argument(call, "running_var"),
                                  call.arguments[6].toDouble()};
  const Normalization layer(call, x, *call.placement);
  const auto run = layer.uses_gpu_kernels() ? normalize_on_gpu : normalize_in_passes;
  const auto [y, mean, inverse] =
      run(layer, whole_argument(call, "bias"), call.arguments[7].toDouble(), running);
  Results results{laid_out_as(x, *call.placement, y), mean, inverse};
  if (call.schema.returns().size() > results.size())
    results.emplace_back(at::empty({0}, x.options().dtype(at::kByte)));  // cuDNN's reserve
  return results;
}

struct NormalizationBackward {
  const Normalization& layer;
  at::Tensor dy;
  at::Tensor mean;
  at::Tensor inverse;
  bool wants_input;

  // Each gives the gradient of the rows, and this rank's terms of those of the weight and the bias.
  Normalized in_passes() const {
    const ChannelPasses passes(layer.rows);
    const at::Tensor sums = passes.gradient_sums(dy, mean, inverse);
    Normalized gradients{at::Tensor(), sums[0].clone(), sums[1].clone()};
    if (!wants_input) return gradients;
    layer.mesh.communicator(kBatchNorm).all_reduce(sums).wait();
    const at::Tensor scale = layer.weight.defined() ? inverse.mul(layer.weight) : inverse;
    sums.mul_(scale).div_(-layer.count);
    return {passes.map(mean, sums[0].mul(inverse), sums[1], dy, scale), gradients[1], gradients[2]};
  }

  Normalized on_gpu() const {
    const bool has_weight = layer.weight.defined();
    const at::Tensor arriving = dy.contiguous(layer.rows.suggest_memory_format());
    const auto [total, product, of_weight, of_bias] = at::batch_norm_backward_reduce(
        arriving, layer.rows, mean, inverse, layer.weight, true, has_weight, has_weight);
    Normalized gradients{at::Tensor(), of_weight, has_weight ? of_bias : total};
    if (!wants_input) return gradients;
    const at::Tensor sums = at::stack({total, product});
    layer.mesh.communicator(kBatchNorm).all_reduce(sums).wait();
    gradients[0] = at::batch_norm_backward_elemt(
        arriving, layer.rows, mean, inverse, layer.weight, sums[0], sums[1],
        device_constant(layer.count, mean.options().dtype(at::kInt)));
    return gradients;
  }

  Normalized without_rows() const {
    if (wants_input) layer.mesh.communicator(kBatchNorm).all_reduce(layer.zero_rows(2)).wait();
    return {layer.rows, layer.zero_rows(1)[0], layer.zero_rows(1)[0]};
  }

  Normalized run() const {
    if (!layer.has_rows()) return without_rows();
    return layer.uses_gpu_kernels() ? on_gpu() : in_passes();
  }
};

std::optional<Results> normalize_backward(const OpCall& call) {
  const at::Tensor& x = call["input"].toTensor();
  const std::optional<Placement> placement = placement_of(x) ? placement_of(x) : call.placement;
  if (!placement || call.lead > 1 || placement->axis == 1 || !uses_batch(call)) return std::nullopt;
  const bool is_native = call.find("output_mask").has_value();
  const auto wants = [&](size_t index) {
    return !is_native || call["output_mask"].toListRef()[index].toBool();
  };
  const Normalization layer(call, x, *placement);
  const at::TensorOptions options = statistic_options(x);
  const Normalized gradients =
      NormalizationBackward{
          layer, local_rows(call.tensor_at(is_native ? 0 : 1), *placement, kBatchNorm),
          whole_argument(call, "save_mean").to(options),
          whole_argument(call, is_native ? "save_invstd" : "save_var").to(options), wants(0)}
          .run();
  Results results(3, at::Tensor());
  if (wants(0)) results[0] = laid_out_as(x, *placement, gradients[0]);
  const at::ScalarType type = layer.weight.defined() ? layer.weight.scalar_type() : x.scalar_type();
  for (const size_t index : {1, 2}) {
    if (wants(index) && gradients[index].defined())
      results[index] = make_partial(gradients[index].to(type), placement->partition);
  }
  return results;
}

// With running statistics it is pointwise. And instance normalisation has the rows as its channels.
std::optional<Split> without_collectives(const OpCall& call) {
  const bool is_backward = call.schema.name().ends_with("backward");
  if (call.lead > (is_backward ? 1U : 0U)) return std::nullopt;
  if (call.axis() != 1) {
    if (uses_batch(call)) return std::nullopt;
    Split split(call, {call.axis(), is_backward ? Split::kPartial : Split::kWhole});
    return is_backward ? split.cut({0, 1}, call.axis()) : split.cut({0}, call.axis());
  }
  const c10::IValue& average = call["running_mean"];
  if (average.isTensor() && average.toTensor().defined()) return std::nullopt;
  Split split(call, {1, 0, 0, Split::kWhole});
  split.cut_all(0).cut({0}, 1);
  if (const std::optional<size_t> reserve = call.find("reserveSpace"))
    split.cut({*reserve}, Split::kWhole);
  return is_backward ? split.cut({1}, 1) : split;
}

}  // namespace

void add_batch_norm_rules(RuleTable& table) {
  table.decompose("native_batch_norm cudnn_batch_norm", normalize);
  table.decompose("native_batch_norm_backward cudnn_batch_norm_backward", normalize_backward);
  table.add(
      "native_batch_norm cudnn_batch_norm native_batch_norm_backward cudnn_batch_norm_backward",
      without_collectives);
}

}  // namespace abreast::engine::sharding
