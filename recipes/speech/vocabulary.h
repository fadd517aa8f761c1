#pragma once

#include <span>

#include "common/files.h"

namespace recipes::speech {

using Labels = std::vector<int64_t>;

// A label is the place of a character. CTC's blank comes after the last.
class Vocabulary {
 public:
  explicit Vocabulary(const std::string& characters);

  int64_t blank() const { return std::ssize(characters_); }
  Labels encode(const std::string& text) const;
  std::string decode(std::span<const int64_t> labels) const;

 private:
  std::u32string characters_;
};

// A character on each line. Lines that begin with # are comments, and \# is that character.
std::string read_characters(const Path& path);

// With single spaces between its words, and none around them.
std::string normalize_whitespace(const std::string& transcript);

}  // namespace recipes::speech
