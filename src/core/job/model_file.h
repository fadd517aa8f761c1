#pragma once

// The container of a model's file. The supervisor unpacks it once for all workers, and packs the
// result.

#include <string>

#include "base/file.h"
#include "core/job/config.h"

namespace abreast::engine {

struct ModelFile {
  std::string name;
  std::string config;   // JSON; empty for a bare HDF5 file, which may have its own
  int weights = -1;     // a descriptor of the HDF5 file, if there is one
  std::string version;  // of Keras
};

struct OpenModelFile {
  ModelFile source;
  Descriptor weights;
};

// Reads a .keras archive, packed or as a folder; an HDF5 file; or the JSON of `model.to_json()`.
OpenModelFile open_model_file(const Path& path);

// Writes a .keras archive, or copies a file that is complete already, into an empty file. It calls
// `tick` as it makes progress.
void write_model_file(const ModelFile& model, SaveFormat format, int descriptor,
                      const std::function<void()>& tick);

}  // namespace abreast::engine
