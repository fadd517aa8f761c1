#pragma once

#include "common/files.h"

namespace recipes::speech {

struct Waveform {
  std::vector<float> samples;  // the mean of the channels, with 1 for full scale
  int64_t rate = 0;
};

// Anything that libsndfile reads, WAV and FLAC among it.
Waveform read_audio(const Path& path);

// How many samples resample() makes. A `speed` above 1 is faster and higher, as on a tape.
int64_t resampled_count(int64_t count, int64_t from_rate, int64_t to_rate, double speed);
std::vector<float> resample(const Waveform& waveform, int64_t rate, double speed);

}  // namespace recipes::speech
