#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace recipes::speech {

// The logarithm of the power in Hann windows of 20 ms, one every 10 ms. An utterance's values
// together have a mean of 0 and a deviation of 1.
class FeatureExtractor {
 public:
  // Without mel bands, there is a feature for each 50 Hz below half the rate.
  FeatureExtractor(int64_t rate, int64_t mel_bands);

  int64_t rate() const { return rate_; }
  int64_t count() const { return bands_.defined() ? bands_.size(1) : width() / 2; }
  int64_t frames_in(int64_t samples) const;
  // (frames, count)
  at::Tensor extract(std::span<const float> samples) const;

 private:
  int64_t width() const { return rate_ / 50; }
  int64_t stride() const { return rate_ / 100; }

  int64_t rate_;
  at::Tensor window_;
  at::Tensor bands_;  // (frequencies, bands)
};

}  // namespace recipes::speech
