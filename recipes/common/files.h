#pragma once

#include <abreast/arguments.h>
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
// As UTF-8 with \n for line ends, from whatever an editor or a spreadsheet made of it.
std::string read_text(const Path& path);
std::vector<std::string> read_lines(const Path& path);

// With its folder. A failure leaves what was there.
void write_file(const Path& path, std::string_view bytes);

std::string trimmed(std::string_view text);
std::string lowercase(std::string text);

}  // namespace recipes
