#pragma once

#include "speech/features.h"
#include "speech/manifest.h"
#include "speech/network.h"
#include "speech/vocabulary.h"

namespace recipes::speech {

struct Augmentation {
  double speed = 0;  // an utterance is played at 1, 1 - speed or 1 + speed
  double noise = 0;  // the most white noise to add, as a part of the utterance's own level
};

// Utterances as the network hears them.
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
  // Its samples are the features, and whatever else `make` gives.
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
