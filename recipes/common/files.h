#pragma once

#include <abreast/text_files.h>
#include <fmt/format.h>

#include <filesystem>
#include <string>
#include <vector>

namespace recipes {

using abreast::BadInput;
using Path = std::filesystem::path;

template <typename... Values>
BadInput bad_input(fmt::format_string<Values...> format, Values&&... values) {
  return BadInput(fmt::format(format, std::forward<Values>(values)...));
}

std::string read_file(const Path& path);

// Writes the file atomically, and creates its folder if needed. A failure leaves any old file
// intact.
void write_file(const Path& path, std::string_view bytes);

std::string trimmed(std::string_view text);
std::string lowercase(std::string text);

}  // namespace recipes
