#include "apps/doctor/squeezed_text.h"

#include <re2/re2.h>

#include <array>
#include <charconv>

namespace abreast::engine::doctor {
namespace {

constexpr std::string_view kQuotes = "'\"`";

// The first two are also how far a character moves the output on.
enum Treatment : uint8_t { dropped, kept, examined };

constexpr std::array<Treatment, 256> kTreatments = [] {
  std::array<Treatment, 256> all{};
  for (int c = '!'; c <= '~'; ++c) all[c] = kept;
  for (const char c : kQuotes) all[c] = dropped;
  all['*'] = all['|'] = dropped;
  all['\n'] = all['\\'] = all['&'] = all['['] = examined;
  return all;
}();

bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

// Some characters, and the one that they stand for.
struct Escape {
  size_t size = 1;
  char meaning = ' ';
};

Escape after_backslash(std::string_view text) {
  if (text.size() < 2) return {};
  if (text[1] == 'n') return {2, '\n'};
  if (text[1] == 'r' || text[1] == 't') return {2};
  if (text.starts_with("\\033")) return {4};
  const size_t size = text[1] == 'u' ? 6 : 4;
  if ((text[1] != 'u' && text[1] != 'x') || text.size() < size) return {};
  unsigned code = 0;
  if (std::from_chars(&text[2], &text[2] + size - 2, code, 16).ptr != &text[2] + size - 2)
    return {};
  return {size, code < 0x80 ? static_cast<char>(code) : ' '};
}

Escape entity(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, char>, 8> kEntities{{{"&lt;", '<'},
                                                                        {"&gt;", '>'},
                                                                        {"&amp;", '&'},
                                                                        {"&quot;", ' '},
                                                                        {"&apos;", ' '},
                                                                        {"&#39;", ' '},
                                                                        {"&#x27;", ' '},
                                                                        {"&nbsp;", ' '}}};
  for (const auto& [name, meaning] : kEntities) {
    if (text.starts_with(name)) return {name.size(), meaning};
  }
  return {1, '&'};
}

// A colour code whose escape character was lost or spelled out.
Escape colour(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && (is_digit(text[end]) || text[end] == ';')) ++end;
  return end > 1 && end < text.size() && text[end] == 'm' ? Escape{end + 1} : Escape{1, '['};
}

Escape escape_at(std::string_view text) {
  switch (text[0]) {
    case '\\':
      return after_backslash(text);
    case '&':
      return entity(text);
    case '[':
      return colour(text);
    default:
      return {1, text[0]};
  }
}

// How much of a line's start is like that of the one before, if one number is as good as another.
size_t count_shared(std::string_view line, std::string_view before) {
  constexpr size_t kLongest = 200;
  size_t own = 0;
  size_t other = 0;
  while (own < std::min(line.size(), kLongest) && other < before.size() && line[own] != '\n') {
    if (is_digit(line[own]) && is_digit(before[other])) {
      while (own < line.size() && is_digit(line[own])) ++own;
      while (other < before.size() && is_digit(before[other])) ++other;
    } else if (line[own] == before[other++]) {
      ++own;
    } else {
      break;
    }
  }
  return own;
}

// Only a shared prefix goes, since the middle of a wrapped message may look like one.
size_t count_prefix(std::string_view line, std::string_view before) {
  static const RE2 prefix(
      R"((?:[ \t>|]|&gt;|\x1b?\[[\d;]+m)"
      R"(|\[[^\] ]+\](?:<std\w+>)?:?)"                                // torchrun, kubectl and MPI
      R"(|\([\w:.]+ pid=\d+[^)]*\))"                                  // Ray
      R"(|\[?(?:\d+-\d+-\d+[T ])?\d+:\d+:\d[\d.,:+Z]*\]?)"            // a time
      R"(|std(?:out|err) [FP] |[A-Z][a-z]{2} +\d+ [\d:]+ \S+ \S+: )"  // containerd and syslog
      R"(|(?:[\w.-]*\d|master): |[\w.-]+ +\|)+)",                     // srun, pdsh and Compose
      RE2::Latin1);
  const std::string_view shared = line.substr(0, count_shared(line, before));
  re2::StringPiece rest(shared.data(), shared.size());
  if (shared.empty() || !RE2::Consume(&rest, prefix)) return 0;
  const std::string_view found = line.substr(0, shared.size() - rest.size());
  // MPI's labels are counted, so one stays wherever the rank changes.
  const bool is_new_rank = found.find("]<") != std::string::npos && !before.starts_with(found);
  return is_new_rank ? 0 : found.size();
}

// The first line of a JSON string begins after its quotation mark.
std::string_view within_string(std::string_view line) {
  for (size_t end = line.size(); end > 0; --end) {
    if (line[end - 1] == '"' && (end == 1 || line[end - 2] != '\\')) return line.substr(end);
  }
  return line;
}

}  // namespace

void SqueezedText::assign(std::string_view text) {
  characters_.resize(std::max(characters_.size(), text.size() + 1));
  places_.resize(characters_.size());
  char* const out = characters_.data();
  uint32_t* const places = places_.data();
  size_t size = 0;
  size_t line_start = 0;
  for (size_t place = 0; place < text.size();) {
    const Treatment treatment = kTreatments[static_cast<unsigned char>(text[place])];
    out[size] = text[place];
    places[size] = place;
    if (treatment != examined) {
      size += treatment;
      ++place;
      continue;
    }
    const auto [length, meaning] = escape_at(text.substr(place));
    place += length;
    if (meaning == '\n') {
      const std::string_view before = text.substr(line_start, place - length - line_start);
      line_start = place;
      place += count_prefix(text.substr(place), length == 1 ? before : within_string(before));
    } else if (kTreatments[static_cast<unsigned char>(meaning)] != dropped) {
      out[size++] = meaning;
    }
  }
  places[size] = text.size();
  size_ = size;
}

std::string squeeze_expression(std::string_view expression) {
  std::string squeezed(expression);
  std::erase_if(squeezed, [](char c) { return c == ' ' || kQuotes.find(c) != std::string::npos; });
  return squeezed;
}

}  // namespace abreast::engine::doctor
