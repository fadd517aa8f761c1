#pragma once

// The outside of a model's file. The supervisor unpacks it once for all workers, and packs the
// result.

#include <string>

#include "base/file.h"
#include "keras/overrides.h"

namespace abreast::keras {

struct ModelSource {
  std::string name;
  std::string config;   // JSON; empty for a bare HDF5 file, which may have its own
  int weights = -1;     // a descriptor of the HDF5 file, if there is one
  std::string version;  // of Keras
};

struct ArchiveFile {
  ModelSource source;
  Descriptor weights;
};

// Reads a .keras archive, packed or as a folder; an HDF5 file; or the JSON of `model.to_json()`.
ArchiveFile unpack_archive(const Path& path);

// Writes a .keras archive, or copies a file that is whole already, into an empty file, and
// calls `tick` as it gets on.
void pack_archive(const ModelSource& model, SaveFormat format, int descriptor,
                  const std::function<void()>& tick);

}  // namespace abreast::keras
