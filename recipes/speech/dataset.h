#pragma once

#include "speech/features.h"
#include "speech/manifest.h"
#include "speech/network.h"
#include "speech/vocabulary.h"

namespace recipes::speech {

struct Augmentation {
  // Each utterance is played at a speed of 1, 1 - `speed` or 1 + `speed`.
  double speed = 0;
  // This is the maximum level of added white noise, as a fraction of the utterance's own level.
  double noise = 0;
};

// Loads utterances, augments them, and converts them to the network's input features.
class SpeechDataset {
 public:
  using Sample = abreast::Data::Sample;

  SpeechDataset(const ModelConfig& config, std::vector<Utterance> utterances,
                Augmentation augmentation = {});

  int64_t size() const { return std::ssize(utterances_); }
  const Utterance& operator[](int64_t index) const { return utterances_[index]; }
  const Vocabulary& vocabulary() const { return vocabulary_; }

  int64_t frames_of(const Sample& sample) const;
  int64_t max_frames() const;
  at::Tensor features_of(const Sample& sample) const;
  // Returns a data set whose samples come from `make`, and which is batched by their lengths.
  abreast::Data data(MakeSample make) const;

 private:
  double speed_of(const Sample& sample) const;

  FeatureExtractor features_;
  Vocabulary vocabulary_;
  std::vector<Utterance> utterances_;
  Augmentation augmentation_;
};

int64_t frames_of(const Utterance& utterance, const FeatureExtractor& features, double speed = 1);

}  // namespace recipes::speech
