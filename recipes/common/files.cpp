#include "common/files.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

namespace recipes {

std::string read_file(const Path& path) {
  if (std::error_code absent; is_directory(path, absent))
    throw bad_input("{} is a folder", path.string());
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw bad_input("cannot read {}: {}", path.string(), std::strerror(errno));
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

void write_file(const Path& path, std::string_view bytes) {
  std::error_code error;
  if (path.has_parent_path()) create_directories(path.parent_path(), error);
  const Path temporary = Path(path) += ".part";
  if (!error) {
    std::ofstream file(temporary, std::ios::binary);
    file << bytes;
    file.close();
    if (!file) error.assign(errno, std::generic_category());
  }
  if (!error) rename(temporary, path, error);
  if (!error) return;
  std::error_code absent;
  remove(temporary, absent);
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
