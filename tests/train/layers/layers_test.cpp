// What the comparison with Keras cannot reach: each instruction set, and random numbers.

#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/ones.h>
#include <hwy/targets.h>

#include "base/atomic_file.h"
#include "support/models.h"
#include "support/ranks.h"
#include "train/layers/conv_operation.h"
#include "train/layers/products.h"
#include "train/layers/rnn_library.h"

namespace abreast::engine::testing {
namespace {

struct RnnCase {
  int64_t samples;
  int64_t steps;
  int64_t features;
  RnnStack::Form form;
  bool has_mask = false;
};

// The output, the input's gradient, and the parameters'.
Tensors run_rnn(const Operation& operation, const RnnCase& shape, c10::Device device) {
  Call call{.wants_gradient = {true}, .backward_follows = true};
  int64_t inputs = shape.features;
  const bool is_gru = shape.form.cell == kernels::RnnCell::gru;
  for (const auto& [units, has_bias] : shape.form.layers) {
    const int64_t columns = (is_gru ? 3 : 4) * units;
    call.parameters.push_back(noise("kernel", {inputs, columns}, 0.3).to(device));
    call.parameters.push_back(noise("recurrent", {units, columns}, 0.2).to(device));
    if (has_bias)
      call.parameters.push_back(
          noise("bias", is_gru ? Shape{2, columns} : Shape{columns}, 0.3).to(device));
    inputs = units;
  }
  for (const at::Tensor& weights : call.parameters) {
    call.gradients.push_back(weights.new_full(weights.sizes(), 0.5));  // they must be added to
  }
  const at::Tensor x = noise("x", {shape.samples, shape.steps, shape.features}).to(device);
  Tensors given{x};
  if (shape.has_mask) {
    given.push_back(noise("mask", {shape.samples, shape.steps}).gt(0).to(device, at::kFloat));
    call.wants_gradient.push_back(false);
  }
  const at::Tensor y = operation.forward(call, given)[0];
  Tensors results{y, operation.backward(call, {noise("dy", y.sizes().vec()).to(device)})[0]};
  results.insert(results.end(), call.gradients.begin(), call.gradients.end());
  call.backward_follows = false;
  results.push_back(operation.forward(call, given)[0]);
  return results;
}

// Against LibTorch's own on the CPU.
void expect_right_rnns(c10::Device device) {
  for (RnnCase shape :
       {RnnCase{1, 1, 1, {{{1}}, false}}, RnnCase{37, 5, 3, {{{13}}, true}},
        RnnCase{131, 3, 70, {{{17}, {5, false}, {64}}, false}},
        RnnCase{64, 14, 1, {{{32}, {64}, {128}}, true}}, RnnCase{7, 23, 5, {{{9}, {20}}, true}},
        RnnCase{5, 30, 4, {{{19}}, true}, true}, RnnCase{70, 4, 4, {{{6}}, false}, true}}) {
    for (const auto cell : {kernels::RnnCell::gru, kernels::RnnCell::lstm}) {
      shape.form.cell = cell;
      const Function reference([&](const Tensors& x, const Tensors& weights) {
        return Tensors{library_rnn(shape.form, x[0], weights, x.size() > 1 ? x[1] : at::Tensor())};
      });
      const Tensors expected = run_rnn(reference, shape, c10::kCPU);
      const Tensors actual = run_rnn(RnnStack(shape.form), shape, device);
      for (size_t i = 0; i < expected.size(); ++i)
        EXPECT_TRUE(close(actual[i], expected[i])) << shape.samples << " samples, result " << i;
    }
  }
}

// Against LibTorch's own, in float64.
void expect_right_convolutions() {
  struct Case {
    Shape x, kernel;
    ConvOperation::Form form;
  };
  for (const auto& [shape, kernel, form] :
       {Case{{3, 7, 9, 80}, {3, 3, 80, 112}, {{1, 1}, {1, 1}, {1, 1}}},
        Case{{9, 14, 11, 16}, {3, 3, 16, 32}, {{1, 1}, {0, 2}, {0, 2}}},
        Case{{9, 9, 10, 176}, {3, 3, 176, 176}, {{1, 1}, {1, 0}, {1, 0}}},
        Case{{5, 33, 20, 3}, {5, 4, 3, 21}, {{2, 3}, {1, 0}, {2, 3}}},
        Case{{8, 11, 11, 32}, {1, 1, 32, 50}, {{1, 1}, {0, 0}, {0, 0}}},
        Case{{2, 9, 9, 64}, {1, 1, 64, 7}, {{2, 2}, {0, 0}, {0, 0}}}}) {
    const Function reference([&form = form](const Tensors& x, const Tensors& w) {
      const at::Tensor padded = at::constant_pad_nd(
          x[0].movedim(3, 1), {form.before[1], form.after[1], form.before[0], form.after[0]});
      return Tensors{
          at::conv2d(padded, w[0].permute({3, 2, 0, 1}), w[1], form.strides).movedim(1, 3)};
    });
    const auto run = [&shape = shape, &kernel = kernel](const Operation& operation,
                                                        at::ScalarType type) {
      const Tensors weights{noise("kernel", kernel).to(type), noise("bias", {kernel[3]}).to(type)};
      Call call{.parameters = weights,
                .gradients = {weights[0].clone(), weights[1].clone()},
                .wants_gradient = {true},
                .backward_follows = true};
      const at::Tensor y = operation.forward(call, {noise("x", shape).to(type)})[0];
      return Tensors{y, operation.backward(call, {noise("dy", y.sizes().vec()).to(type)})[0],
                     call.gradients[0], call.gradients[1]};
    };
    const Tensors expected = run(reference, at::kDouble);
    const Tensors actual = run(ConvOperation(form, nullptr), at::kFloat);
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(close(actual[i], expected[i], 1e-5)) << format_shape(kernel) << ", result " << i;
  }
}

void expect_right_products() {
  for (const auto& [rows, inputs, units] :
       {std::tuple(37, 300, 401), std::tuple(531, 129, 131), std::tuple(16, 1024, 16)}) {
    const at::Tensor x = noise("x", {rows, inputs});
    const at::Tensor kernel = noise("kernel", {inputs, units});
    const at::Tensor dy = noise("dy", {units, rows}).t();
    const at::Tensor sum = kernel.clone();
    add_kernel_gradient(sum, x, dy);
    EXPECT_TRUE(close(sum, kernel.addmm(x.t(), dy))) << rows;
    EXPECT_TRUE(close(linear_forward(x, kernel, kernel[0]), kernel[0].addmm(x, kernel))) << rows;
    EXPECT_TRUE(close(product_with_transpose(dy, kernel), dy.mm(kernel.t()))) << rows;
  }
}

TEST(Kernels, AreRightOnEveryInstructionSet) {
  for (int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
    const int64_t target = left & -left;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    expect_right_rnns(c10::kCPU);
    expect_right_convolutions();
    expect_right_products();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Kernels, AreRightOnAnyNumberOfThreads) {
  const int before = at::get_num_threads();
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    expect_right_rnns(c10::kCPU);
    expect_right_convolutions();
    expect_right_products();
  }
  at::set_num_threads(before);
}

TEST(FusedGru, SaturatesAndPassesNanOn) {
  const RnnStack gru({{{2}}, false});
  Call call{.parameters = {at::ones({1, 6}), at::ones({2, 6}), at::ones({2, 6})}};
  const auto output_for = [&](double x) {
    return gru.forward(call, {at::ones({1, 3, 1}).mul(x)})[0][0][0].item<float>();
  };
  EXPECT_EQ(output_for(1e30), 0);  // the update gate keeps the zero state
  EXPECT_EQ(output_for(-1e30), -1);
  EXPECT_TRUE(std::isnan(output_for(NAN)));
}

TEST(FusedGru, JoinsOnlyLayersWhoseOutputNobodyElseReads) {
  Graph graph;
  const std::string options = R"("units": 3, "return_sequences": true)";
  const ValueId a = layer(graph, "a", "GRU", options, {graph.add_input({4, 3})});
  const ValueId b = layer(graph, "b", "GRU", options, {a});
  const ValueId d = layer(graph, "d", "GRU", options, {layer(graph, "c", "GRU", options, {b})});
  graph.outputs = {layer(graph, "add", "Add", "", {b, d})};
  fuse_rnn_stacks(graph, {});
  std::vector<std::vector<std::string>> layers;
  std::ranges::transform(graph.nodes, std::back_inserter(layers), &Node::layers);
  EXPECT_EQ(layers, (std::vector<std::vector<std::string>>{{"a", "b"}, {"c", "d"}, {"add"}}));
}

at::Tensor dropped(const std::string& options, uint64_t step, Range positions, c10::Device device) {
  Graph graph;
  layer(graph, "drop", "Dropout", options, {graph.add_input({20, 25})});
  Call call{.step = {true, RandomKey(step), 400, positions}};
  const at::Tensor ones = at::ones({positions.size(), 20, 25}).to(device);
  return graph.nodes[0].operation->forward(call, {ones})[0].cpu();
}

TEST(Dropout, DropsAtItsRateIndependently) {
  const at::Tensor y = dropped(R"("rate": 0.25)", 1, {0, 400}, c10::kCPU).flatten(1);
  const at::Tensor gone = y.eq(0).to(at::kFloat);
  const auto both = [](const at::Tensor& a, const at::Tensor& b) {
    return a.mul(b).mean().item<double>();
  };
  EXPECT_NEAR(gone.mean().item<double>(), 0.25, 0.004);
  EXPECT_FLOAT_EQ(y.max().item<float>(), 1 / 0.75F);
  EXPECT_NEAR(both(gone, gone.roll(1, 0)), 0.0625, 0.003);
  EXPECT_NEAR(both(gone, gone.roll(1, 1)), 0.0625, 0.003);
  const at::Tensor later = dropped(R"("rate": 0.25)", 2, {0, 400}, c10::kCPU).flatten(1).eq(0);
  EXPECT_NEAR(both(gone, later), 0.0625, 0.003);
}

TEST(Dropout, SharesADrawAlongAnAxisOfTheNoiseShape) {
  const at::Tensor y =
      dropped(R"("rate": 0.5, "noise_shape": [null, 1, 25])", 1, {0, 9}, c10::kCPU);
  EXPECT_TRUE(y.eq(y.narrow(1, 0, 1)).all().item<bool>());
  EXPECT_FALSE(y.eq(y.narrow(2, 0, 1)).all().item<bool>());
}

TEST(Registry, IsWhatTheDocsList) {
  if (std::getenv("ABREAST_REWRITE_DOCS") != nullptr)
    write_file(ABREAST_LAYERS_PAGE, describe_built_ins());
  EXPECT_EQ(read_text(ABREAST_LAYERS_PAGE), describe_built_ins())
      << "run this with ABREAST_REWRITE_DOCS=1";
}

class LayersTest : public OnEachSetting {};

TEST_P(LayersTest, RecurrentStacksAreRight) {
  expect_right_rnns(bind_device(GetParam().hardware, 0));
}

TEST_P(LayersTest, DropoutFollowsTheSampleAndNotTheDevice) {
  const at::Tensor whole = dropped(R"("rate": 0.4)", 7, {0, 400}, c10::kCPU);
  const c10::Device device = bind_device(GetParam().hardware, 0);
  EXPECT_TRUE(dropped(R"("rate": 0.4)", 7, {123, 160}, device).equal(whole.slice(0, 123, 160)));
}

TEST_P(LayersTest, BatchNormalizationIsExactAtALargeMean) {
  const at::Tensor x = noise("x", {101, 3}, 0.5).add(300);
  const at::Tensor variance = x.to(at::kDouble).var(0, /*unbiased=*/false);
  in_groups([&](Communicator& group, c10::Device device) {
    Graph graph;
    layer(graph, "norm", "BatchNormalization", R"("momentum": 0)", {graph.add_input({3})});
    const Range mine = even_part(101, group.size(), group.rank());
    Call call{.step = {true, {}, 101, mine}, .batch_group = &group};
    for (int i = 0; i < 4; ++i) call.parameters.push_back(at::ones({3}).to(device));
    graph.nodes[0].operation->forward(call, {x.slice(0, mine.begin, mine.end).to(device)});
    EXPECT_TRUE(close(call.parameters[3], variance));
  });
}

INSTANTIATE_TEST_SUITE_P(Host, LayersTest, settings_without_a_card(),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, LayersTest, settings_with_cards(),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace abreast::engine::testing
