#pragma once

#include <charconv>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine {

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);

// The trimmed pieces between separators. Empty pieces are kept, so that callers can refuse them.
std::vector<std::string> split(std::string_view text, char separator);

// The number that the whole of `text` spells, if it does.
template <typename T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const char* end = std::to_address(text.end());
  const auto result = std::from_chars(std::to_address(text.begin()), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

// "340MiB", "1.5 GB", "8G" or "4096". The letters alone are binary, as `docker` and `ulimit` have
// them.
std::optional<int64_t> parse_bytes(std::string_view text);

// As people count: "part-2" comes before "part-10".
bool comes_before(const std::string& first, const std::string& second);

// "a, b, c and 7 more"
std::string list_some(const std::vector<std::string>& names, size_t most = 8);

size_t edit_distance(std::string_view first, std::string_view second);

// The candidate that the fewest edits turn `text` into. There must be one.
std::string nearest(std::string_view text, const std::vector<std::string>& candidates);

// The text of a file that a person saved, as UTF-8: without a byte-order mark, and converted if
// that mark says UTF-16.
std::string decode_text(std::string_view bytes);

// Control characters other than a line break, spelled out so that they cannot steer a terminal.
std::string printable(std::string_view text);

std::string format_count(int64_t count);                         // 97,313
std::string format_count(int64_t count, std::string_view noun);  // 1 step, 2 steps
std::string format_bytes(int64_t bytes);                         // 1.5 GiB
std::string format_seconds(double seconds);                      // 0.25 s, 3 min 20 s

}  // namespace abreast::engine
