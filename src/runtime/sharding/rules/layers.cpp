// The operators of layers that treat each sample apart.

#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {
namespace {

constexpr int64_t kPartial = Split::kPartial;

// These arguments have the samples as their first axis. `size` is one that begins with their
// number.
Rule by_sample(const std::vector<size_t>& operands, const std::vector<int64_t>& results = {0},
               std::optional<size_t> size = std::nullopt) {
  return [=](const OpCall& call) -> std::optional<Split> {
    if (call.axis() != 0 || std::ranges::count(operands, call.lead) == 0) return std::nullopt;
    Split split(call, {});
    split.results.assign(results.begin(), results.end());
    for (const size_t operand : operands) split.cuts[operand] = 0;
    if (size) split.size = {*size};
    return split;
  };
}

// For operators that also take a single sample, whose first axis is then one that they mix.
Rule if_of_rank(int64_t rank, const Rule& rule) {
  return [=](const OpCall& call) { return call.rank() == rank ? rule(call) : std::nullopt; };
}

Rule attention(const std::vector<size_t>& operands, const std::vector<int64_t>& results) {
  return [rule = by_sample(operands, results)](const OpCall& call) -> std::optional<Split> {
    std::optional<Split> split = call.rank() == 4 ? rule(call) : std::nullopt;
    for (const char* name : {"attn_mask", "attn_bias"}) {
      if (const std::optional<size_t> mask = call.find(name); mask && split)
        split->cuts[*mask] = -4;
    }
    return split;
  };
}

Rule layer_norm(const std::vector<size_t>& operands, bool is_backward) {
  return [=](const OpCall& call) -> std::optional<Split> {
    if (-call.axis_from_end() <= std::ssize(call["normalized_shape"].toListRef()) ||
        std::ranges::count(operands, call.lead) == 0) {
      return std::nullopt;
    }
    Split split(call, {call.axis(), is_backward ? kPartial : call.axis()});
    for (const size_t operand : operands) split.cuts[operand] = call.axis();
    return split;
  };
}

// A second derivative makes the samples the channels, over which a convolution sums.
std::optional<Split> convolution(const OpCall& call) {
  if (call.lead == 0 && call.axis() == 0) return Split(call, {0}).cut({0}, 0);
  if (call.axis() != 1 || call["transposed"].toBool() || call["groups"].toInt() != 1)
    return std::nullopt;
  return Split(call, {kPartial}).cut({0, 1}, 1).cut({2}, kPartial);
}

std::optional<Split> embedding(const OpCall& call) {
  if (call.lead != 1) return std::nullopt;
  return Split(call, {call.axis()}).cut({1}, call.axis());
}

std::optional<Split> embedding_backward(const OpCall& call) {
  if (call["scale_grad_by_freq"].toBool() || call.axis() >= call.tensor_at(1).dim())
    return std::nullopt;
  return Split(call, {kPartial}).cut({0, 1}, call.axis());
}

}  // namespace

void add_layer_rules(RuleTable& table) {
  table.add("convolution", convolution);
  table.add("convolution_backward", by_sample({0, 1}, {0, kPartial}));
  table.add("im2col", if_of_rank(4, by_sample({0})));
  table.add("col2im", if_of_rank(3, by_sample({0})));

  table.add(
      "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d "
      "adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices channel_shuffle",
      by_sample({0}));
  table.add(
      "avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
      "_adaptive_avg_pool3d_backward max_unpool2d max_unpool3d grid_sampler_2d grid_sampler_3d "
      "cudnn_grid_sampler",
      by_sample({0, 1}));
  table.add(
      "adaptive_max_pool2d_backward adaptive_max_pool3d_backward grid_sampler_2d_backward "
      "grid_sampler_3d_backward cudnn_grid_sampler_backward",
      by_sample({0, 1, 2}));
  table.add("max_pool2d_with_indices_backward max_pool3d_with_indices_backward",
            by_sample({0, 1, 7}));
  table.add("affine_grid_generator", by_sample({0}, {0}, 1));
  for (const std::string name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d",
        "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d",
        "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
        "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    table.add(name, by_sample({0}));
    table.add(name + "_backward", by_sample({0}, {0}, 2));
  }

  table.add("native_layer_norm _fused_rms_norm", layer_norm({0}, /*is_backward=*/false));
  table.add("native_layer_norm_backward", layer_norm({0, 1, 3, 4}, /*is_backward=*/true));
  table.add("_fused_rms_norm_backward", layer_norm({0, 1, 3}, /*is_backward=*/true));
  table.add("native_group_norm", by_sample({0}, {0}, 3));
  table.add("native_group_norm_backward", by_sample({0, 1, 2, 3}, {0, kPartial}, 5));

  table.add("embedding", embedding);
  table.add("embedding_dense_backward", embedding_backward);
  table.add("_thnn_fused_lstm_cell _thnn_fused_gru_cell", by_sample({0, 1, 2}));
  table.add("_thnn_fused_lstm_cell_backward_impl", by_sample({0, 1, 2, 3, 4}, {0, 0, kPartial}));
  table.add("_thnn_fused_gru_cell_backward", by_sample({0, 1}, {0, 0, 0, kPartial}));

  // A GPU's fused kernels are reached through by_rows(), since they also return their random state.
  table.add("_scaled_dot_product_flash_attention_for_cpu", attention({0, 1, 2}, {0}));
  table.add("_scaled_dot_product_flash_attention_for_cpu_backward",
            attention({0, 1, 2, 3, 4, 5}, {0}));
  table.costly(
      "convolution convolution_backward embedding _scaled_dot_product_flash_attention_for_cpu "
      "_scaled_dot_product_flash_attention_for_cpu_backward");
}

}  // namespace abreast::engine::sharding
