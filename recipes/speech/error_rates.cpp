#include "speech/error_rates.h"

#include <utf8.h>

#include <algorithm>
#include <iterator>
#include <numeric>
#include <sstream>
#include <utility>
#include <vector>

namespace recipes::speech {
namespace {

// Uses the algorithm of Wagner and Fischer (1974), keeping one row of the table. It takes time
// proportional to the product of the two lengths.
template <typename Items>
EditCounts edit_distance(const Items& reference, const Items& hypothesis) {
  std::vector<int64_t> row(hypothesis.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const auto& item : reference) {
    int64_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const int64_t substitution = diagonal + (item == hypothesis[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({substitution, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return {row.back(), std::ssize(reference)};
}

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

}  // namespace

EditCounts word_errors(const std::string& reference, const std::string& hypothesis) {
  return edit_distance(words_of(reference), words_of(hypothesis));
}

EditCounts character_errors(const std::string& reference, const std::string& hypothesis) {
  return edit_distance(utf8::utf8to32(reference), utf8::utf8to32(hypothesis));
}

}  // namespace recipes::speech
