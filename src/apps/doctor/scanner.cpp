#include "apps/doctor/scanner.h"

#include <re2/re2.h>
#include <re2/set.h>

#include <algorithm>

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
  std::vector<std::string> texts;
  std::vector<std::unique_ptr<RE2>> compiled;  // when first needed, which most never are

  const RE2& operator[](size_t expression) {
    std::unique_ptr<RE2>& pattern = compiled[expression];
    if (!pattern) pattern = std::make_unique<RE2>(texts[expression], options());
    if (!pattern->ok()) throw internal_error("{} is no regular expression", texts[expression]);
    return *pattern;
  }
};

Scanner::Scanner(const std::vector<std::string_view>& expressions, Take take)
    : patterns_(std::make_unique<Patterns>()), take_(std::move(take)) {
  for (const std::string_view given : expressions) {
    const std::string& expression = patterns_->texts.emplace_back(squeeze_expression(given));
    // A gap would multiply the states of the search for them all, so that stops short of it.
    if (patterns_->starts.Add(expression.substr(0, expression.find(".{")), nullptr) < 0)
      throw internal_error("{} is no regular expression", given);
  }
  patterns_->compiled.resize(expressions.size());
  if (!patterns_->starts.Compile()) throw internal_error("the signatures are too many");
}

Scanner::~Scanner() = default;

void Scanner::begin(std::string file) {
  file_ = std::move(file);
  hits_.assign(patterns_->texts.size(), 0);
  first_line_ = 1;
  position_ = {position_.file + 1, 0};
  text_.clear();
}

void Scanner::scan(std::string_view piece) {
  text_ += piece;
  // Most files are one piece, which need not be searched twice.
  if (!piece.empty() && text_.size() < 16 * kOverlap) return;
  squeezed_.assign(text_);
  const size_t size = squeezed_.view().size();
  size_t end = piece.empty() ? size : size - std::min(size, kOverlap);
  // Nor may white space pile up.
  while (text_.size() - squeezed_.place(end) > 64 * kOverlap) ++end;
  std::vector<int> present;
  patterns_->starts.Match(squeezed_.view(), &present);
  std::ranges::sort(present);
  for (const int expression : present) search(expression, end);
  const std::string_view done = std::string_view(text_).substr(0, squeezed_.place(end));
  first_line_ += std::ranges::count(done, '\n');
  position_.offset += static_cast<int64_t>(end);
  text_.erase(0, done.size());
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

// Its evidence is the line around those places of the text, even if JSON has escaped the breaks.
Hit Scanner::hit_at(size_t begin, size_t end) const {
  constexpr size_t kAround = 120;
  const std::string_view text = text_;
  std::string_view before = text.substr(begin - std::min(begin, kAround), std::min(begin, kAround));
  std::string_view after = text.substr(end, kAround);
  for (const std::string_view line_break : {"\n", "\\n"}) {
    if (const size_t last = before.rfind(line_break); last != std::string::npos)
      before.remove_prefix(last + line_break.size());
    after = after.substr(0, after.find(line_break));
  }
  return {.evidence = {file_, 0, written(begin - before.size(), end + after.size())},
          .before = std::string(before)};
}

void Scanner::search(size_t expression, size_t end) {
  const RE2& pattern = (*patterns_)[expression];
  const std::string_view squeezed = squeezed_.view();
  std::vector<re2::StringPiece> parts(1 + pattern.NumberOfCapturingGroups());
  const auto range = [&](re2::StringPiece part) {
    const size_t first = part.data() - squeezed.data();
    return std::pair(squeezed_.place(first), squeezed_.place(first + part.size() - 1) + 1);
  };
  int64_t line = first_line_;
  size_t counted = 0;
  for (size_t from = 0; hits_[expression] < kMostHits &&
                        pattern.Match(squeezed, from, squeezed.size(), RE2::UNANCHORED,
                                      parts.data(), std::ssize(parts));) {
    const size_t first = parts[0].data() - squeezed.data();
    if (first >= end) return;
    from = first + parts[0].size();
    ++hits_[expression];
    const auto [begin, after] = range(parts[0]);
    line += std::ranges::count(std::string_view(text_).substr(counted, begin - counted), '\n');
    counted = begin;
    Hit hit = hit_at(begin, after);
    hit.evidence.line = line;
    hit.position = {position_.file, position_.offset + static_cast<int64_t>(first)};
    for (const re2::StringPiece part : std::span(parts).subspan(1)) {
      hit.captures.push_back(part.empty() ? "" : written(range(part).first, range(part).second));
    }
    take_(expression, std::move(hit));
  }
}

}  // namespace abreast::engine::doctor
