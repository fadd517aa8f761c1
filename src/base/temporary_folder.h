#pragma once

#include <cstdlib>

#include "base/error.h"
#include "base/file.h"

namespace abreast::engine {

// A new folder under TMPDIR, which goes with this object unless it is kept.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "abreast-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw bad_input("cannot make {}: {}", name, errno_text());
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    if (!is_kept_) remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }
  void keep() { is_kept_ = true; }

 private:
  Path path_;
  bool is_kept_ = false;
};

}  // namespace abreast::engine
