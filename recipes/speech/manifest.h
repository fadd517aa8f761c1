#pragma once

#include <nlohmann/json.hpp>

#include "common/sample_filter.h"

namespace recipes::speech {

struct Utterance {
  // This is the file name as the user wrote it.
  std::string name;
  std::string path;
  std::string transcript;
  int64_t samples = 0;
  int64_t rate = 0;

  double seconds() const { return static_cast<double>(samples) / static_cast<double>(rate); }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Utterance, name, path, transcript, samples, rate)

// Decodes the whole file, so that a damaged one is found before training starts.
Utterance load_utterance(const std::string& name, const Path& path);

// Returns the usable rows of a CSV file. `check` can throw BadInput to reject a row.
std::vector<Utterance> read_manifest(const Path& path, const SampleFilter& sample_filter,
                                     const std::function<void(const Utterance&)>& check);

}  // namespace recipes::speech
