#pragma once

#include <abreast/model.h>

#include <nlohmann/json.hpp>

namespace recipes::speech {

constexpr const char* kProgram = "abreast-speech";

// Describes the model, and is saved with its weights.
struct ModelConfig {
  std::string preset = "full";
  int64_t sample_rate = 16'000;
  // A value of 0 selects a spectrogram.
  int64_t mel_bands = 0;
  std::string characters;

  void check() const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelConfig, preset, sample_rate, mel_bands, characters)

// Returns the number of output steps. The first convolution has a stride of two frames.
inline int64_t steps_of(int64_t frames) {
  return (frames + 1) / 2;
}

// Builds DeepSpeech2 (Amodei and others, 2016). It maps an input of shape (frames, features, 1) to
// logits for each step.
abreast::Model build_network(const ModelConfig& config, int64_t max_frames);

// Returns the preset's defaults for Abreast's training options.
abreast::Arguments training_options(const ModelConfig& config);

}  // namespace recipes::speech
