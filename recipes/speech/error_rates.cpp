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

// Wagner and Fischer (1974), a row at a time: O(said × heard).
template <typename Items>
Errors compare(const Items& said, const Items& heard) {
  std::vector<int64_t> row(heard.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const auto& item : said) {
    int64_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const int64_t replacing = diagonal + (item == heard[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replacing, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return {row.back(), std::ssize(said)};
}

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

}  // namespace

Errors word_errors(const std::string& said, const std::string& heard) {
  return compare(words_of(said), words_of(heard));
}

Errors character_errors(const std::string& said, const std::string& heard) {
  return compare(utf8::utf8to32(said), utf8::utf8to32(heard));
}

}  // namespace recipes::speech
