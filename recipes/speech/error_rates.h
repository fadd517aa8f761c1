#pragma once

#include <cstdint>
#include <string>

namespace recipes::speech {

// A rate is the edits of all utterances over their length together, never a mean of their rates.
struct Errors {
  int64_t edits = 0;   // the fewest substitutions, deletions and insertions
  int64_t length = 0;  // of what was said

  Errors& operator+=(Errors more) { return *this = {edits + more.edits, length + more.length}; }
  double rate() const {
    return static_cast<double>(edits) / static_cast<double>(length > 0 ? length : 1);
  }
};

Errors word_errors(const std::string& said, const std::string& heard);
Errors character_errors(const std::string& said, const std::string& heard);

}  // namespace recipes::speech
