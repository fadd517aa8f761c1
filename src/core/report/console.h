#pragma once

#include <cstdio>
#include <string_view>

#include "core/report/report.h"

namespace abreast::engine {

enum class Verbosity { warnings, lines, progress };

// Messages and progress for a person: a bar that redraws itself on a terminal, and plain lines
// anywhere else.
class Console {
 public:
  explicit Console(std::FILE* stream);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  void set_verbosity(Verbosity verbosity) { verbosity_ = verbosity; }
  // A warning, an error or a hint begins with that word, and is said at any verbosity.
  void say(std::string_view text);
  void show(const Progress& progress);
  // Takes the bar away, before something else writes to the terminal.
  void clear() { write(""); }

 private:
  void write(std::string_view text);

  std::FILE* stream_;
  bool is_terminal_;
  Verbosity verbosity_ = Verbosity::progress;
  bool bar_showing_ = false;
  double last_line_seconds_ = 0;
};

}  // namespace abreast::engine
