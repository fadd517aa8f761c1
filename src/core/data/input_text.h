#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace abreast::engine {

// A text file that a person saved, as UTF-8 without a byte-order mark. It may be gzipped, or in
// UTF-16 with that mark. Any other encoding is refused, with the line where that shows.
class InputText {
 public:
  explicit InputText(const Path& path);
  // `path` is only for errors.
  InputText(const Descriptor& unzipped, const Path& path);
  InputText(const InputText&) = delete;
  InputText& operator=(const InputText&) = delete;

  std::string_view text() const { return text_; }
  // Without their ends, which may be of any system.
  std::vector<std::string> lines() const;

 private:
  Mapping mapping_;
  std::string decoded_;
  std::string_view text_;
};

// Judged by a file's first bytes.
bool could_be_text(std::string_view bytes);

}  // namespace abreast::engine
