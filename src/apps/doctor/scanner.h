#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "apps/doctor/findings.h"
#include "apps/doctor/squeezed_text.h"

namespace abreast::engine::doctor {

struct Hit {
  Evidence evidence;
  Position position;
  std::string before;                 // what precedes it on its line
  std::vector<std::string> captures;  // as they were written
};

// Finds many regular expressions in a stream, at a cost that hardly depends on their number. It
// searches a SqueezedText, so a line that a terminal broke mid-word, or that has run into the next,
// matches as well as any. Spaces and quotation marks in an expression count for nothing. A gap, as
// in .{0,80}, may stand neither in brackets nor in an expression that is a list of alternatives.
class Scanner {
 public:
  // Past this many in one file, an expression's hits are no longer taken.
  static constexpr int kMostHits = 1000;

  using Take = std::function<void(size_t expression, Hit)>;
  Scanner(const std::vector<std::string_view>& expressions, Take take);
  Scanner(const Scanner&) = delete;
  Scanner& operator=(const Scanner&) = delete;
  ~Scanner();

  void begin(std::string file);
  // An empty piece ends the file.
  void scan(std::string_view piece);
  // How far it has come.
  Position position() const { return position_; }

 private:
  struct Patterns;

  void search(size_t expression, size_t end);
  Hit hit_at(size_t begin, size_t end) const;
  std::string written(size_t begin, size_t end) const;

  std::unique_ptr<Patterns> patterns_;
  Take take_;
  std::string file_;
  std::vector<int> hits_;  // by expression
  std::string text_;       // what is left of the last piece, and then this one
  SqueezedText squeezed_;
  int64_t first_line_ = 1;  // these two are where that begins
  Position position_;
};

}  // namespace abreast::engine::doctor
