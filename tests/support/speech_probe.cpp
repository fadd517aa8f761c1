// Shows the tests what abreast-speech does inside, as JSON:
//
//   speech-probe features FILE RATE MEL_BANDS SPEED
//   speech-probe decode WIDTH < logits of several utterances

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "speech/audio.h"
#include "speech/decoding.h"
#include "speech/features.h"

int main(int /*argc*/, char** argv) {  // NOLINT(bugprone-exception-escape)
  using namespace recipes::speech;
  nlohmann::json results;
  if (std::string(argv[1]) == "features") {
    const FeatureExtractor features(std::stoi(argv[3]), std::stoi(argv[4]));
    for (const at::Tensor& row :
         features.extract(resample(read_audio(argv[2]), features.rate(), std::stod(argv[5])))
             .unbind())
      results.push_back(
          std::vector(row.const_data_ptr<float>(), row.const_data_ptr<float>() + row.numel()));
  } else {
    for (const nlohmann::json& utterance : nlohmann::json::parse(std::cin)) {
      std::vector<at::Tensor> steps;
      for (const std::vector<float> step : utterance) steps.push_back(at::tensor(step));
      results.push_back({{"greedy", decode_greedily(at::stack(steps))},
                         {"beam", decode_with_beam(at::stack(steps), std::stoi(argv[2]))}});
    }
  }
  std::cout << results;
}
