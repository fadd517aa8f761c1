#include "common/files.h"

#include <utf8.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

namespace recipes {
namespace {

std::string from_utf16(std::string_view bytes) {
  const size_t high = bytes.starts_with("\xFF\xFE") ? 1 : 0;
  std::u16string units;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    units += static_cast<char16_t>(static_cast<uint8_t>(bytes[i + high]) << 8 |
                                   static_cast<uint8_t>(bytes[i + 1 - high]));
  }
  return utf8::utf16to8(units);
}

}  // namespace

std::string read_file(const Path& path) {
  if (std::error_code absent; is_directory(path, absent))
    throw bad_input("{} is a folder", path.string());
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw bad_input("cannot read {}: {}", path.string(), std::strerror(errno));
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

std::string read_text(const Path& path) try {
  std::string bytes = read_file(path);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) bytes = from_utf16(bytes);
  std::string text;
  for (size_t i = bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0; i < bytes.size(); ++i) {
    if (bytes[i] != '\r' || bytes[i + 1] != '\n') text += bytes[i] == '\r' ? '\n' : bytes[i];
  }
  const auto fault =
      std::min(utf8::find_invalid(text.begin(), text.end()), std::ranges::find(text, 0));
  if (fault == text.end()) return text;
  throw BadInput(fmt::format("{}, line {}: this is not UTF-8 text", path.string(),
                             std::count(text.begin(), fault, '\n') + 1),
                 "save the file as UTF-8");
} catch (const utf8::exception&) {
  throw bad_input("{} begins as UTF-16 does, but is not", path.string());
}

std::vector<std::string> read_lines(const Path& path) {
  std::istringstream text(read_text(path));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

void write_file(const Path& path, std::string_view bytes) {
  std::error_code error;
  if (path.has_parent_path()) create_directories(path.parent_path(), error);
  const Path draft = Path(path) += ".part";
  if (!error) {
    std::ofstream file(draft, std::ios::binary);
    file << bytes;
    file.close();
    if (!file) error.assign(errno, std::generic_category());
  }
  if (!error) rename(draft, path, error);
  if (!error) return;
  std::error_code absent;
  remove(draft, absent);
  throw bad_input("cannot write {}: {}", path.string(), error.message());
}

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kSpace) + 1));
}

std::string lowercase(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

}  // namespace recipes
