// Runs an optimizer on supplied gradients, so that the Python tests can compare it with Keras'.
//
//   apply-gradients cpu|gpu OPTIMIZER_JSON ROWS.npy
//
// Row 0 holds the weights and each later row one step's gradients. It prints the final weights.

#include <ATen/ops/empty.h>

#include "core/data/array_file.h"
#include "runtime/device/cuda.h"
#include "train/optim/optimizer.h"

int main(int argc, char** argv) try {
  using namespace abreast::engine;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const c10::Device device = arguments.at(0) == "gpu" ? bind_gpu(0, "gpu:0") : c10::kCPU;
  const ArrayFile file = open_array(arguments.at(2));
  const Array rows(file.source);
  const auto row = [&](int64_t index) {
    at::Tensor values = at::empty({rows.sample_size()}, at::kFloat);
    rows.read(index, values.data_ptr<float>());
    return values.to(device);
  };

  Graph graph;
  const ParameterId id = graph.add_parameter({.name = "weights", .shape = {rows.sample_size()}});
  const ParameterStore store(graph, {.buckets = {{{id}, {0}}}}, {.device = device});
  store.value(id).copy_(row(0));
  Optimizer optimizer(read_optimizer(Settings::parse(arguments.at(1), "optimizer")), store);
  for (int64_t step = 1; step < file.source.samples(); ++step) {
    store.gradient(id).add_(row(step));
    optimizer.step();
  }
  const at::Tensor weights = store.value(id).cpu();
  fmt::print("{}\n", fmt::join(std::span(weights.data_ptr<float>(), weights.numel()), " "));
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
