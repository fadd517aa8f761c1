#pragma once

#include <nlohmann/json.hpp>

#include "common/sample_filter.h"

namespace recipes::speech {

struct Utterance {
  std::string name;  // as the user wrote it
  std::string path;
  std::string transcript;
  int64_t samples = 0;
  int64_t rate = 0;

  double seconds() const { return static_cast<double>(samples) / static_cast<double>(rate); }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Utterance, name, path, transcript, samples, rate)

// It reads all of the sound, so that no fault in it waits for training.
Utterance load_utterance(const std::string& name, const Path& path);

// The good rows of a CSV. `check` may throw BadInput to have one left out.
std::vector<Utterance> read_manifest(const Path& path, const SampleFilter& sample_filter,
                                     const std::function<void(const Utterance&)>& check);

}  // namespace recipes::speech
