#include "apps/doctor/scanner.h"

#include <re2/re2.h>
#include <re2/set.h>

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

// No hit is longer, so one that begins before the last so many characters of a piece is whole.
constexpr size_t kOverlap = 8192;

RE2::Options options() {
  RE2::Options options(RE2::Latin1);
  options.set_max_mem(32 << 20);
  return options;
}

}  // namespace

struct Scanner::Patterns {
  RE2::Set starts{options(), RE2::UNANCHORED};
  std::deque<RE2> each;
};

Scanner::Scanner(const std::vector<std::string_view>& expressions)
    : patterns_(std::make_unique<Patterns>()) {
  for (const std::string_view given : expressions) {
    std::string expression(given);
    std::erase(expression, ' ');
    // A gap would multiply the states of the search for them all, so that stops short of it.
    const bool is_sound =
        patterns_->each.emplace_back(expression, options()).ok() &&
        patterns_->starts.Add(expression.substr(0, expression.find(".{")), nullptr) >= 0;
    if (!is_sound) throw internal_error("{} is no regular expression", given);
  }
  if (!patterns_->starts.Compile()) throw internal_error("the signatures are too many");
}

Scanner::~Scanner() = default;

void Scanner::begin(std::string file, Take take) {
  file_ = std::move(file);
  take_ = std::move(take);
  hits_.assign(patterns_->each.size(), 0);
  first_line_ = 1;
  text_.clear();
}

void Scanner::squeeze() {
  squeezed_.resize(text_.size() + 1);
  places_.resize(text_.size() + 1);
  char* const out = squeezed_.data();
  uint32_t* const places = places_.data();
  const std::string_view text = text_;
  size_t size = 0;
  for (uint32_t place = 0; place < text.size(); ++place) {
    out[size] = text[place];
    places[size] = place;
    size += static_cast<unsigned char>(text[place]) > ' ' ? 1 : 0;
  }
  squeezed_.resize(size);
  places[size] = text.size();
}

void Scanner::scan(std::string_view piece) {
  text_ += piece;
  squeeze();
  size_t end =
      piece.empty() ? squeezed_.size() : squeezed_.size() - std::min(squeezed_.size(), kOverlap);
  // Nor may white space pile up.
  while (text_.size() - places_[end] > 64 * kOverlap) ++end;
  std::vector<int> present;
  patterns_->starts.Match(squeezed_, &present);
  std::ranges::sort(present);
  for (const int expression : present) search(expression, end);
  first_line_ += std::count(text_.begin(), text_.begin() + places_[end], '\n');
  text_.erase(0, places_[end]);
}

std::string Scanner::written(size_t begin, size_t end) const {
  std::string words;
  for (const char c :
       std::string_view(text_).substr(begin, std::min<size_t>(end - begin, kOverlap))) {
    const bool is_space = c == ' ' || c == '\t';
    if (c != '\n' && c != '\r' && !(is_space && words.ends_with(' '))) words += is_space ? ' ' : c;
  }
  return std::string(trim(words));
}

void Scanner::search(size_t expression, size_t end) {
  constexpr size_t kAround = 120;
  const RE2& pattern = patterns_->each[expression];
  std::vector<re2::StringPiece> parts(1 + pattern.NumberOfCapturingGroups());
  const auto range = [&](re2::StringPiece part) {
    const size_t first = part.data() - squeezed_.data();
    return std::pair<size_t, size_t>(places_[first], places_[first + part.size() - 1] + 1);
  };
  int64_t line = first_line_;
  size_t counted = 0;
  for (size_t from = 0; hits_[expression] < kMostHits &&
                        pattern.Match(squeezed_, from, squeezed_.size(), RE2::UNANCHORED,
                                      parts.data(), std::ssize(parts));) {
    const size_t first = parts[0].data() - squeezed_.data();
    if (first >= end) return;
    from = first + parts[0].size();
    ++hits_[expression];
    const auto [begin, after] = range(parts[0]);
    line += std::count(text_.begin() + static_cast<int64_t>(std::exchange(counted, begin)),
                       text_.begin() + static_cast<int64_t>(begin), '\n');
    const std::string_view before =
        std::string_view(text_).substr(begin - std::min(begin, kAround), std::min(begin, kAround));
    const std::string_view rest = std::string_view(text_).substr(after, kAround);
    Hit hit{{file_, line,
             written(begin - before.size() + (before.rfind('\n') + 1),
                     after + std::min(rest.find('\n'), rest.size()))}};
    for (const re2::StringPiece part : std::span(parts).subspan(1)) {
      hit.captures.push_back(part.empty() ? "" : written(range(part).first, range(part).second));
    }
    take_(expression, std::move(hit));
  }
}

}  // namespace abreast::engine::doctor
