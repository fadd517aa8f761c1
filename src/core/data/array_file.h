#pragma once

#include <string>

#include "base/file.h"
#include "core/data/array.h"

namespace abreast::engine {

// A user's array, open and checked. Plain files are used in place. Compressed ones are unpacked
// once, into a temporary file.
struct ArrayFile {
  Path path;
  Descriptor file;
  ArraySource source;
};

// `name` is a .npy, .npz or IDX file, gzipped or not, told apart by content. "FILE.npz:key" picks
// one array of an archive that has several.
ArrayFile open_array(const std::string& name);

// A file, or what is in it if it is gzipped. Unpacking stops at the length that an array declares,
// or at the limit for text. `name` is for errors.
Descriptor open_unzipped(const Path& path, const std::string& name);

}  // namespace abreast::engine
