#include "speech/features.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/fft_rfft.h>
#include <ATen/ops/hann_window.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/real.h>
#include <ATen/ops/zeros.h>

#include "common/files.h"

namespace recipes::speech {
namespace {

// Returns triangular filters of height 1, evenly spaced on HTK's mel scale between 0 and half the
// sample rate.
at::Tensor mel_filterbank(double rate, int64_t width, int64_t bands) {
  constexpr double kKnee = 700;
  const at::Tensor corners =
      at::linspace(0, std::log1p(rate / 2 / kKnee), bands + 2, at::kDouble).expm1().mul(kKnee);
  const at::Tensor hertz =
      at::arange(width / 2 + 1, at::kDouble).mul(rate / static_cast<double>(width)).unsqueeze(1);
  const at::Tensor peak = corners.narrow(0, 1, bands);
  const auto slope = [&](int64_t first) {
    const at::Tensor foot = corners.narrow(0, first, bands);
    return hertz.sub(foot).div(peak.sub(foot));
  };
  return slope(0).minimum(slope(2)).clamp_min(0).to(at::kFloat);
}

}  // namespace

FeatureExtractor::FeatureExtractor(int64_t rate, int64_t mel_bands) : rate_(rate) {
  if (rate < 1000 || rate > 192'000)
    throw bad_input("the sample rate must be from 1000 to 192000 Hz, not {}", rate);
  window_ = at::hann_window(width(), /*periodic=*/true);
  if (mel_bands == 0) return;
  if (mel_bands > 0 && mel_bands < width())
    bands_ = mel_filterbank(static_cast<double>(rate), width(), mel_bands);
  if (!bands_.defined() || bands_.sum(0).min().item<float>() == 0)
    throw bad_input("at {} Hz, {} mel bands are too many: some would hold no frequency", rate,
                    mel_bands);
}

int64_t FeatureExtractor::frames_in(int64_t samples) const {
  return std::max<int64_t>(0, samples - width()) / stride() + 1;
}

at::Tensor FeatureExtractor::extract(std::span<const float> samples) const {
  constexpr double kSilence = 1e-10;
  const at::Tensor signal = at::zeros({std::max(width(), std::ssize(samples))});
  std::ranges::copy(samples, signal.data_ptr<float>());
  const at::Tensor spectrum = at::fft_rfft(signal.unfold(0, width(), stride()).mul(window_));
  const at::Tensor power =
      at::real(spectrum).square().addcmul_(at::imag(spectrum), at::imag(spectrum));
  const at::Tensor levels =
      (bands_.defined() ? power.mm(bands_) : power.narrow(1, 0, count())).add(kSilence).log_();
  levels.sub_(levels.mean());
  return levels.div_(levels.square().mean().sqrt_().clamp_min_(1e-3));
}

}  // namespace recipes::speech
