#pragma once

#include "common/files.h"

namespace recipes::speech {

struct Waveform {
  // The channels are averaged, and full scale is 1.
  std::vector<float> samples;
  int64_t rate = 0;
};

// Reads any format that libsndfile supports, including WAV and FLAC.
Waveform read_audio(const Path& path);

// Returns the number of samples that resample() produces. A `speed` above 1 makes the audio both
// faster and higher in pitch.
int64_t resampled_count(int64_t count, int64_t from_rate, int64_t to_rate, double speed);
std::vector<float> resample(const Waveform& waveform, int64_t rate, double speed);

}  // namespace recipes::speech
