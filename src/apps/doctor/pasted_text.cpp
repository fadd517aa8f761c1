#include "apps/doctor/pasted_text.h"

#include <re2/re2.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine::doctor {

std::string PastedText::read_piece() {
  std::string bytes(1 << 20, '\0');
  size_t size = 0;
  while (size < bytes.size()) {
    const ssize_t count = read(descriptor_, &bytes[size], bytes.size() - size);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) throw bad_input("cannot read {}: {}", name_, errno_text());
    size += std::max<ssize_t>(0, count);
  }
  bytes.resize(size);
  return bytes;
}

// A code may straddle two pieces.
void PastedText::drop_escapes(std::string& text) {
  if (escape_ == Escape::outside && text.find('\x1b') == std::string::npos) return;
  std::erase_if(text, [&](char c) {
    if (escape_ == Escape::outside && c != '\x1b') return false;
    if (escape_ == Escape::outside) {
      escape_ = Escape::begun;
    } else {
      const bool goes_on = escape_ == Escape::begun ? c == '[' : c >= ' ' && c < '@';
      escape_ = goes_on ? Escape::within : Escape::outside;
    }
    return c != '\n';
  });
}

std::string PastedText::decoded(std::string bytes) {
  if (pieces_++ == 0) {
    original_ = bytes;
    const bool has_two = bytes.size() > 1;
    if (bytes.starts_with("\xff\xfe") || (has_two && bytes[0] != 0 && bytes[1] == 0))
      order_ = Order::little;
    if (bytes.starts_with("\xfe\xff") || (has_two && bytes[0] == 0 && bytes[1] != 0))
      order_ = Order::big;
  }
  if (order_ == Order::none) return pieces_ > 1 ? bytes : decode_text(bytes);
  // A piece may end within a pair of surrogates, and no rule needs what those stand for.
  bytes.resize(bytes.size() / 2 * 2);
  for (size_t i = order_ == Order::little ? 1 : 0; i < bytes.size(); i += 2) {
    if ((bytes[i] & 0xf8) == 0xd8) std::tie(bytes[i], bytes[i ^ 1]) = std::pair('\0', '?');
  }
  const std::string mark = order_ == Order::little ? "\xff\xfe" : "\xfe\xff";
  return decode_text(bytes.starts_with(mark) ? bytes : mark + bytes);
}

std::string PastedText::next() {
  std::string text;
  while (text.empty()) {
    std::string bytes = read_piece();
    if (bytes.empty()) break;
    text = decoded(std::move(bytes));
    // Beside line feeds, a carriage return is a progress bar's, and counts as no line.
    if (pieces_ == 1 && text.find('\n') == std::string::npos &&
        text.find('\r') != std::string::npos) {
      std::ranges::replace(text, '\r', '\n');
      std::ranges::replace(original_, '\r', '\n');
    }
    drop_escapes(text);
    // A web page gives no-break spaces.
    if (text.find("\u00a0") != std::string::npos)
      RE2::GlobalReplace(&text, RE2("\u00a0", RE2::Latin1), " ");
  }
  return text;
}

std::vector<Line> lines_of(std::string_view text, int64_t first_number) {
  static const RE2 prefix(
      R"((?:> ?)*(?:\[pod/\S+\] |\[rank\d+\]:|\[\d+,\d+\]<std\w+>:)?(?:\d{4}-\d\d-\d\dT[\d:.]+Z )?)",
      RE2::Latin1);
  std::vector<Line> lines;
  for (size_t begin = 0; begin < text.size(); ++first_number) {
    const size_t end = std::min(text.find('\n', begin), text.size());
    re2::StringPiece line(&text[begin], end - begin);
    begin = end + 1;
    if (line.empty()) continue;
    if (line[0] == '>' || line[0] == '[' || line[0] == '2') RE2::Consume(&line, prefix);
    while (!line.empty() && line[line.size() - 1] == '\r') line.remove_suffix(1);
    lines.push_back({first_number, std::string(line)});
  }
  return lines;
}

}  // namespace abreast::engine::doctor
