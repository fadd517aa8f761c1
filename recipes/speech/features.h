#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace recipes::speech {

// Computes the log power spectrum in Hann windows of 20 ms, taken every 10 ms. Each utterance is
// normalised as a whole to a mean of 0 and a standard deviation of 1.
class FeatureExtractor {
 public:
  // If `mel_bands` is 0, there is one feature for each 50 Hz below half the sample rate.
  FeatureExtractor(int64_t rate, int64_t mel_bands);

  int64_t rate() const { return rate_; }
  int64_t count() const { return bands_.defined() ? bands_.size(1) : width() / 2; }
  int64_t frames_in(int64_t samples) const;
  // Returns a tensor of shape (frames, count()).
  at::Tensor extract(std::span<const float> samples) const;

 private:
  int64_t width() const { return rate_ / 50; }
  int64_t stride() const { return rate_ / 100; }

  int64_t rate_;
  at::Tensor window_;
  // The mel filterbank has the shape (frequencies, bands).
  at::Tensor bands_;
};

}  // namespace recipes::speech
