#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "apps/doctor/findings.h"

namespace abreast::engine::doctor {

struct Hit {
  Evidence evidence;
  std::vector<std::string> captures;  // as they were written
};

// Finds many regular expressions in a stream, at a cost that hardly depends on their number. It
// searches the text with all white space taken out, so a line that a terminal broke mid-word, or
// that has run into the next, matches as well as any.
class Scanner {
 public:
  // Past this many in one file, an expression's hits are no longer taken.
  static constexpr int kMostHits = 1000;

  explicit Scanner(const std::vector<std::string_view>& expressions);
  Scanner(const Scanner&) = delete;
  Scanner& operator=(const Scanner&) = delete;
  ~Scanner();

  using Take = std::function<void(size_t expression, Hit)>;
  void begin(std::string file, Take take);
  // An empty piece ends the file.
  void scan(std::string_view piece);

 private:
  struct Patterns;

  void squeeze();
  void search(size_t expression, size_t end);
  std::string written(size_t begin, size_t end) const;

  std::unique_ptr<Patterns> patterns_;
  std::string file_;
  Take take_;
  std::vector<int> hits_;  // by expression
  int64_t first_line_ = 1;
  std::string text_;  // what is left of the last piece, and then this one
  std::string squeezed_;
  std::vector<uint32_t> places_;  // of each squeezed character, in the text
};

}  // namespace abreast::engine::doctor
