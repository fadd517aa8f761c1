#pragma once

#include <span>

#include "common/files.h"

namespace recipes::speech {

using Labels = std::vector<int64_t>;

// Maps characters to labels. A label is a character's index, and the CTC blank follows the last
// one.
class Vocabulary {
 public:
  explicit Vocabulary(const std::string& characters);

  int64_t blank() const { return std::ssize(characters_); }
  Labels encode(const std::string& text) const;
  std::string decode(std::span<const int64_t> labels) const;

 private:
  std::u32string characters_;
};

// Reads a file with one character on each line. A line that starts with # is a comment, and \#
// stands for the character # itself.
std::string read_characters(const Path& path);

// Returns the transcript with one space between words, and none at either end.
std::string normalize_whitespace(const std::string& transcript);

}  // namespace recipes::speech
