#pragma once

#include <string_view>

#include "base/file.h"

namespace abreast::engine {

// A file that appears under its name whole, or not at all. Creating it early finds an unwritable
// place before any work is done.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int descriptor() const { return file_.get(); }
  void commit();

 private:
  Path path_;
  Path draft_;
  bool draft_exists_ = false;
  Descriptor file_;
};

void write_file(const Path& path, std::string_view bytes);

}  // namespace abreast::engine
