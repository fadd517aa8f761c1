// A user's program on the public API. It trains with fit() or with a loop, as its first argument
// says, and fails unless plain LibTorch gives the same weights.

#include <ATen/ops/mse_loss.h>
#include <ATen/ops/randn.h>
#include <abreast/abreast.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace {

constexpr int64_t kBatch = 8;
constexpr int64_t kSamples = 27;  // so that the last batch leaves one worker a single sample
constexpr double kRate = 0.1;

struct Layers {
  torch::nn::Linear first{3, 5};
  torch::nn::BatchNorm1d norm{5};
  torch::nn::Linear head{5, 2};

  abreast::Tensors learning() const {
    return {first->weight, first->bias, norm->weight, norm->bias, head->weight, head->bias};
  }
  abreast::Tensors state() const {
    return {first->weight, norm->weight, norm->running_mean, norm->running_var, head->bias};
  }
};

abreast::Batch batch_of(const abreast::Batch& all, int64_t step) {
  const auto rows = [&](const at::Tensor& x) {
    return x.slice(0, step * kBatch, (step + 1) * kBatch);
  };
  return {{rows(all.inputs[0])}, {rows(all.labels[0])}};
}

void train_plainly(Layers& layers, const abreast::Batch& all) {
  for (int64_t step = 0; step * kBatch < kSamples; ++step) {
    const abreast::Batch batch = batch_of(all, step);
    at::mse_loss(layers.head(layers.norm(layers.first(batch.inputs[0]).tanh())), batch.labels[0])
        .backward();
    for (const at::Tensor& weight : layers.learning())
      weight.detach().sub_(std::exchange(weight.mutable_grad(), {}), kRate);
  }
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): Abreast reports it
  const std::string way = argv[1];
  const std::string head_device = argv[2];
  abreast::Trainer trainer(argc - 2, argv + 2, {{"optimizer", "sgd"}, {"learning_rate", kRate}});

  Layers ours;
  Layers theirs;
  for (size_t i = 0; i < ours.learning().size(); ++i)
    theirs.learning()[i].detach().copy_(ours.learning()[i].detach());
  const abreast::Batch all{{at::randn({kSamples, 3})}, {at::randn({kSamples, 2})}};

  abreast::Model model;
  abreast::Value x = model.module("first", ours.first, model.input({3}));
  x = model.module("norm", ours.norm, model.layer("Activation", {{"activation", "tanh"}}, x));
  {
    std::optional<abreast::DeviceScope> scope;
    if (head_device != "any") scope.emplace(model, head_device);
    model.output(model.module("head", ours.head, x));
  }
  const auto loss = [&](const abreast::Tensors& outputs, const abreast::Tensors& labels) {
    if (way == "throw") throw std::runtime_error("on purpose");
    return at::mse_loss(outputs[0], labels[0]);
  };

  if (way == "loop") {
    abreast::Loop loop(trainer, model, loss, batch_of(all, 0));
    for (const int64_t step : loop.steps(kSamples / kBatch + 1)) loop.step(batch_of(all, step));
    loop.finish();
  } else {
    trainer.fit(model, {all.inputs[0], all.labels[0]}, loss);
  }

  train_plainly(theirs, all);
  for (size_t i = 0; i < ours.state().size(); ++i) {
    if (!ours.state()[i].allclose(theirs.state()[i], 1e-4, 1e-5)) return 1;
  }
  std::cout << "the same, with the head on '" << model.device_of("head") << "'\n";
}
