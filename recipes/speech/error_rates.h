#pragma once

#include <cstdint>
#include <string>

namespace recipes::speech {

// An error rate is the total edits divided by the total length of all utterances. It is not the
// mean of the utterances' own rates.
struct EditCounts {
  // This is the smallest number of substitutions, deletions and insertions.
  int64_t edits = 0;
  // This is the length of the reference transcript.
  int64_t length = 0;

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
