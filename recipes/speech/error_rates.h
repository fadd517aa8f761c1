#pragma once

#include <cstdint>
#include <string>

namespace recipes::speech {

// A rate is the edits of all utterances over their length together, never a mean of their rates.
struct EditCounts {
  int64_t edits = 0;   // the fewest substitutions, deletions and insertions
  int64_t length = 0;  // of what was said

  EditCounts& operator+=(EditCounts more) {
    return *this = {edits + more.edits, length + more.length};
  }
  double rate() const {
    return static_cast<double>(edits) / static_cast<double>(length > 0 ? length : 1);
  }
};

EditCounts word_errors(const std::string& reference, const std::string& hypothesis);
EditCounts character_errors(const std::string& reference, const std::string& hypothesis);

}  // namespace recipes::speech
