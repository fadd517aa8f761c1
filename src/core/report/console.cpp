#include "core/report/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "core/report/table.h"

namespace abreast::engine {
namespace {

constexpr double kSecondsBetweenLines = 10;
constexpr int64_t kBarWidth = 20;

bool can_redraw(std::FILE* stream) {
  const char* terminal = std::getenv("TERM");
  return isatty(fileno(stream)) != 0 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

size_t terminal_width(std::FILE* stream) {
  winsize size{};
  return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Console::Console(std::FILE* stream) : stream_(stream), is_terminal_(can_redraw(stream)) {}

// A closed or full stream must not end the job, so failures here are let go.
void Console::write(std::string_view text) {
  if (std::exchange(bar_showing_, false)) std::fputs("\r\x1b[K", stream_);
  std::fwrite(text.data(), 1, text.size(), stream_);
  std::fflush(stream_);
}

void Console::say(std::string_view text) {
  const bool is_urgent =
      text.starts_with("warning") || text.starts_with("error") || text.starts_with("hint");
  if (is_urgent || verbosity_ != Verbosity::warnings) write(printable(text) + '\n');
}

void Console::show(const Progress& progress) {
  if (verbosity_ != Verbosity::progress) return;
  const bool has_end = progress.steps >= progress.step;  // a program's own loop may not say
  const double left = progress.seconds * static_cast<double>(progress.steps - progress.step) /
                      static_cast<double>(progress.step);
  std::vector<std::string> parts{
      progress.title, fmt::format("{}/{}", progress.step, progress.steps),
      format_seconds(left) + " left",
      fmt::format("{} samples/s", format_count(std::llround(progress.samples_per_second)))};
  if (!has_end) parts = {parts[0], fmt::format("step {}", progress.step), parts[3]};
  for (const auto& score : progress.scores) parts.push_back(format_scores({score}));

  if (!is_terminal_) {
    if (progress.seconds < last_line_seconds_) last_line_seconds_ = 0;
    if (progress.seconds < last_line_seconds_ + kSecondsBetweenLines) return;
    last_line_seconds_ = progress.seconds;
    say(fmt::format("{}", fmt::join(parts, "  ")));
    return;
  }
  if (has_end) {
    const std::string done(kBarWidth * progress.step / std::max<int64_t>(1, progress.steps), '=');
    parts[0] += fmt::format(" [{:<{}}]", done, kBarWidth);
  }
  // A line that wraps cannot be redrawn.
  const size_t room = terminal_width(stream_) - 1;
  std::string line = parts[0].substr(0, room);
  for (size_t i = 1; i < parts.size() && line.size() + 1 + parts[i].size() <= room; ++i) {
    line += ' ' + parts[i];
  }
  write(line);
  bar_showing_ = true;
}

}  // namespace abreast::engine
