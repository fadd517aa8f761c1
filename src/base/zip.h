#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/shape.h"

struct zip;

namespace abreast::engine {

inline bool is_zip(std::string_view bytes) {
  return bytes.starts_with("PK");
}

// Members stream from file to file, in and out, so none is ever whole in a process's memory.
class ZipReader {
 public:
  // `name` is for errors.
  ZipReader(int descriptor, std::string name);

  std::vector<std::string> members() const;
  bool contains(const std::string& member) const;

  // Unpacks a member into a temporary file, and verifies its checksum. One that would be larger
  // than `most_bytes`, or than the room that there is, is refused at once.
  Descriptor extract(const std::string& member, int64_t most_bytes) const;

 private:
  std::string name_;
  std::unique_ptr<zip, void (*)(zip*)> archive_;
};

struct ZipMember {
  std::string name;
  int descriptor = -1;
  Range bytes;  // of that file; empty for all
};

// Writes the members, uncompressed, into an empty file. Equal members give equal bytes. It calls
// `tick` as it gets on.
void write_zip(int descriptor, std::span<const ZipMember> members, std::string_view name,
               const std::function<void()>& tick = {});

}  // namespace abreast::engine
