#include "core/data/input_text.h"

#include <utf8.h>

#include "base/error.h"
#include "base/text.h"
#include "core/data/array_file.h"

namespace abreast::engine {
namespace {

bool is_utf16(std::string_view bytes) {
  return bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
}

// Takes the first line off a text.
std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  if (!text.empty()) text.remove_prefix(text.starts_with("\r\n") ? 2 : 1);
  return line;
}

}  // namespace

bool could_be_text(std::string_view bytes) {
  return is_utf16(bytes) || bytes.substr(0, 4096).find('\0') == std::string_view::npos;
}

InputText::InputText(const Path& path) : InputText(open_unzipped(path, path), path) {}

InputText::InputText(const Descriptor& unzipped, const Path& path)
    : mapping_(unzipped.get()), text_(mapping_.bytes()) {
  if (!could_be_text(text_)) {
    throw bad_input("{} is not text", path.string())
        .with_hint("save a workbook as CSV, and text as UTF-8; give an array with --x");
  }
  if (text_.starts_with("\xEF\xBB\xBF")) text_.remove_prefix(3);
  if (is_utf16(text_)) text_ = decoded_ = decode_text(text_);

  const auto* fault = utf8::find_invalid(text_.begin(), text_.end());
  if (fault == text_.end()) return;
  int64_t line = 0;
  for (std::string_view rest(text_.begin(), fault + 1); !rest.empty(); take_line(rest)) ++line;
  throw bad_input("{}, line {}: this is not UTF-8 text", path.string(), line)
      .with_hint("save the file as UTF-8, which Excel calls \"CSV UTF-8\"");
}

std::vector<std::string> InputText::lines() const {
  std::vector<std::string> lines;
  for (std::string_view rest = text_; !rest.empty();) lines.emplace_back(take_line(rest));
  return lines;
}

}  // namespace abreast::engine
