#pragma once

#include <abreast/model.h>

#include <nlohmann/json.hpp>

namespace recipes::speech {

constexpr const char* kProgram = "abreast-speech";

// What is saved with the weights.
struct ModelConfig {
  std::string preset = "full";
  int64_t sample_rate = 16'000;
  int64_t mel_bands = 0;  // none means a spectrogram
  std::string characters;

  void check() const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelConfig, preset, sample_rate, mel_bands, characters)

// The first convolution makes a step of every two frames.
inline int64_t steps_of(int64_t frames) {
  return (frames + 1) / 2;
}

// DeepSpeech2, after Amodei and others (2016). From (frames, features, 1) to logits for each step.
abreast::Model build_network(const ModelConfig& config, int64_t max_frames);

// Abreast's options, as they suit the preset.
abreast::Arguments training_options(const ModelConfig& config);

}  // namespace recipes::speech
