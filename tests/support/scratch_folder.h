#pragma once

#include <cstdlib>
#include <string>

#include "base/atomic_file.h"
#include "base/error.h"

namespace abreast::engine::testing {

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "abreast-test-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw internal_error("mkdtemp: {}", errno_text());
    path_ = pattern;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

  Path write(const Path& name, std::string_view bytes) const {
    create_directories((path_ / name).parent_path());
    write_file(path_ / name, bytes);
    return path_ / name;
  }

 private:
  Path path_;
};

}  // namespace abreast::engine::testing
