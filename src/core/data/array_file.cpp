#include "core/data/array_file.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"
#include "base/zip.h"
#include "core/data/idx.h"
#include "core/data/input_text.h"
#include "core/data/npy.h"

namespace abreast::engine {
namespace {

ArraySource parse_header(std::string_view bytes, const std::string& name) {
  return is_npy(bytes) ? parse_npy(bytes, name) : parse_idx(bytes, name);
}

// In floating point, because a damaged header may overflow any integer.
double bytes_of_values(const ArraySource& source) {
  double bytes = source.type.size;
  for (const int64_t size : source.shape) bytes *= static_cast<double>(size);
  return bytes;
}

// How long a gzipped file's content may be, and what to say if it is longer.
struct Bound {
  int64_t bytes;
  Error error;
};

// `start` is the first of the content, which is to go into the file `into`.
Bound bound_for(std::string_view start, int64_t zipped_bytes, int into, const std::string& name) {
  if (is_npy(start) || is_idx(start)) {
    const ArraySource array = parse_header(start, name);
    const auto values = static_cast<int64_t>(std::min(bytes_of_values(array), 0x1p62));
    const int64_t bytes = std::min(array.offset + values, limits::unpacked_data(zipped_bytes));
    if (bytes < array.offset + values) {
      throw bad_input("{} is truncated: it is too short to hold the shape {}", name,
                      format_shape(array.shape));
    }
    check_room(into, bytes, name + ", unzipped,");
    return {bytes, bad_input("{} is longer than one array: the shape {} takes {} bytes", name,
                             format_shape(array.shape), values)};
  }
  if (!is_zip(start) && !could_be_text(start))
    throw bad_input("{} is gzipped, and holds neither an array nor text", name);
  const int64_t bytes = limits::unpacked_text(zipped_bytes);
  return {bytes, bad_input("{} unpacks to more than {}, the limit for a gzipped file of its size",
                           name, format_bytes(bytes))
                     .with_hint("if it is meant to be that large, unpack it with gunzip first")};
}

Descriptor gunzip(const Descriptor& file, const std::string& name) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(
      gzdopen(check_system(dup(file.get()), "dup"), "rb"), gzclose);
  Descriptor copy = temporary_file();
  std::optional<Bound> bound;
  int64_t total = 0;
  const auto read = [&](char* to, size_t most) {
    const int size = gzread(stream.get(), to, most);
    // What ends within its first piece is for its reader to judge.
    if (!bound && std::cmp_equal(size, most))
      bound = bound_for({to, most}, file_size(file.get()), copy.get(), name);
    total += size;
    if (bound && total > bound->bytes) throw Error(bound->error);
    return size;
  };
  int status = Z_DATA_ERROR;
  if (copy_to_file(read, copy.get(), fmt::format("{}, unzipped, to TMPDIR", name)))
    gzerror(stream.get(), &status);
  if (status != Z_OK) throw bad_input("{} is truncated or damaged: it cannot be unzipped", name);
  return copy;
}

Descriptor extract_array(const Descriptor& file, const Path& path, const std::string& key) {
  const ZipReader archive(file.get(), path);
  // By the size on the disk, or gzip around the archive would multiply the limit.
  const int64_t most = limits::unpacked_data(file_size(open_input(path).get()));
  std::vector<std::string> keys;
  for (const std::string& member : archive.members()) {
    if (member.ends_with(".npy")) keys.push_back(member.substr(0, member.size() - 4));
  }
  if (keys.empty()) throw bad_input("{} is a ZIP archive with no .npy array in it", path.string());
  if (key.empty() && keys.size() == 1) return archive.extract(keys.front() + ".npy", most);
  if (std::ranges::count(keys, key) > 0) return archive.extract(key + ".npy", most);
  throw bad_input("{} holds {}; {}", path.string(), fmt::join(keys, ", "),
                  key.empty() ? "which one is meant?" : fmt::format("it has no '{}'", key))
      .with_hint(fmt::format("name one, as in {}:{}", path.string(), keys.front()));
}

ArraySource parse_array(std::string_view bytes, const std::string& name) {
  if (bytes.empty()) throw bad_input("{} is empty", name);
  if (!is_npy(bytes) && !is_idx(bytes)) {
    throw bad_input("{} is not a .npy, .npz or IDX file", name)
        .with_hint("give a CSV or TSV file with --data");
  }
  ArraySource source = parse_header(bytes, name);

  const std::string shape = format_shape(source.shape);
  if (source.shape.empty() || std::ranges::count(source.shape, 0) > 0) {
    throw bad_input("{} holds no samples: its shape is {}", name, shape);
  }
  const double needed = bytes_of_values(source);
  const int64_t found = std::ssize(bytes) - source.offset;
  if (needed != static_cast<double>(found)) {
    throw bad_input("{} is {}: the shape {} takes {:.0f} bytes, and it has {}", name,
                    needed > static_cast<double>(found) ? "truncated" : "longer than one array",
                    shape, needed, found);
  }
  return source;
}

}  // namespace

Descriptor open_unzipped(const Path& path, const std::string& name) {
  Descriptor file = open_input(path);
  return Mapping(file.get()).bytes().starts_with("\x1f\x8b") ? gunzip(file, name) : std::move(file);
}

ArrayFile open_array(const std::string& name) {
  ArrayFile array{.path = name};
  std::string key;
  std::error_code unreadable;
  if (const size_t colon = name.rfind(':');
      colon != std::string::npos && !exists(array.path, unreadable)) {
    array.path = name.substr(0, colon);
    key = name.substr(colon + 1);
  }
  array.file = open_unzipped(array.path, name);
  if (is_zip(Mapping(array.file.get()).bytes())) {
    array.file = extract_array(array.file, array.path, key);
  } else if (!key.empty()) {
    throw bad_input("{} is not a .npz archive, so it has no array '{}'", array.path.string(), key);
  }
  array.source = parse_array(Mapping(array.file.get()).bytes(), name);
  array.source.descriptor = array.file.get();
  return array;
}

}  // namespace abreast::engine
