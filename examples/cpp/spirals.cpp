// Tells two spirals apart, on all devices. Try --help.

#include <ATen/ops/rand.h>
#include <ATen/ops/stack.h>
#include <abreast/abreast.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

int main(int argc, char** argv) {
  abreast::Trainer trainer(argc, argv,
                           {{"epochs", 20},
                            {"batch-size", 128},
                            {"optimizer", "adam"},
                            {"learning-rate", 0.01},
                            {"loss", "sparse_categorical_crossentropy"},
                            {"metrics", "accuracy"}});

  const at::Tensor radius = at::rand({4096});
  const at::Tensor arm = at::rand({4096}).round();
  const at::Tensor angle = radius.mul(9).add(arm, 3.14);
  const abreast::Data data(at::stack({angle.cos().mul(radius), angle.sin().mul(radius)}, 1), arm);

  abreast::Model model("spirals");
  abreast::Value x = model.input({2});
  x = model.layer("Dense", {{"units", 64}, {"activation", "relu"}}, x);
  x = model.layer("Dense", {{"units", 64}, {"activation", "relu"}}, x);
  const torch::nn::Linear head(64, 2);
  model.output(model.module("head", head, x));

  trainer.fit(model, data);
  std::cout << "the trained bias:\n" << head->bias << '\n';
}
