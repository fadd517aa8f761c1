#include "speech/audio.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

namespace recipes::speech {
namespace {

using AudioFile = std::unique_ptr<SNDFILE, int (*)(SNDFILE*)>;

AudioFile open_audio(const Path& path, SF_INFO& info) {
  // The lock is needed because libsndfile keeps the last error of sf_open() in a global variable.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  AudioFile file(sf_open(path.c_str(), SFM_READ, &info), sf_close);
  if (!file) throw bad_input("cannot read {}: {}", path.string(), sf_strerror(nullptr));
  return file;
}

using Resampler = std::unique_ptr<soxr, void (*)(soxr_t)>;

Resampler make_resampler(double from_rate, double to_rate) {
  // The lock is needed because all resamplers share tables that the first one creates.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_MQ, 0);
  soxr_error_t error = nullptr;
  Resampler resampler(soxr_create(from_rate, to_rate, 1, &error, nullptr, &quality, nullptr),
                      soxr_delete);
  if (!resampler)
    throw bad_input("cannot resample from {} Hz to {} Hz: {}", from_rate, to_rate, error);
  return resampler;
}

}  // namespace

Waveform read_audio(const Path& path) {
  constexpr int64_t kBlock = 4096;
  SF_INFO info{};
  const AudioFile file = open_audio(path, info);
  Waveform waveform{.rate = info.samplerate};
  std::vector<float> block(kBlock * info.channels);
  while (const sf_count_t count = sf_readf_float(file.get(), block.data(), kBlock)) {
    for (auto frame = block.begin(); frame != block.begin() + count * info.channels;
         frame += info.channels) {
      waveform.samples.push_back(std::accumulate(frame, frame + info.channels, 0.0F) /
                                 static_cast<float>(info.channels));
    }
  }
  if (sf_error(file.get()) != 0)
    throw bad_input("cannot read {}: {}", path.string(), sf_strerror(file.get()));
  // A file that was written to a pipe does not record its length.
  if (info.frames != SF_COUNT_MAX && std::ssize(waveform.samples) < info.frames)
    throw bad_input("{} is cut short", path.string());
  if (waveform.samples.empty()) throw bad_input("{} holds no sound", path.string());
  if (!std::ranges::all_of(waveform.samples, [](float x) { return std::isfinite(x); }))
    throw bad_input("{} has samples that are not numbers", path.string());
  return waveform;
}

int64_t resampled_count(int64_t count, int64_t from_rate, int64_t to_rate, double speed) {
  return std::llround(static_cast<double>(count * to_rate) /
                      (static_cast<double>(from_rate) * speed));
}

std::vector<float> resample(const Waveform& waveform, int64_t rate, double speed) {
  if (waveform.rate == rate && speed == 1) return waveform.samples;
  std::vector<float> samples(
      resampled_count(std::ssize(waveform.samples), waveform.rate, rate, speed));
  const Resampler resampler =
      make_resampler(static_cast<double>(waveform.rate) * speed, static_cast<double>(rate));
  size_t made = 0;
  soxr_process(resampler.get(), waveform.samples.data(), waveform.samples.size(), nullptr,
               samples.data(), samples.size(), &made);
  soxr_process(resampler.get(), nullptr, 0, nullptr, samples.data() + made, samples.size() - made,
               &made);
  if (const soxr_error_t error = soxr_error(resampler.get())) throw std::runtime_error(error);
  return samples;
}

}  // namespace recipes::speech
