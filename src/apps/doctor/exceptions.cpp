#include "apps/doctor/exceptions.h"

#include <re2/re2.h>

#include <algorithm>

#include "apps/doctor/signatures.h"

namespace abreast::engine::doctor {
namespace {

// These are in squeezed characters.
constexpr int64_t kLongestName = 60;
constexpr int64_t kLongestMessage = 300;
constexpr int64_t kLongestFrame = 1500;

Position moved(Position position, int64_t distance) {
  return {position.file, position.offset + distance};
}

bool comes_soon_after(const Hit& hit, std::span<const Hit> others) {
  const auto other =
      std::ranges::lower_bound(others, moved(hit.position, -kLongestFrame), {}, &Hit::position);
  return other != others.end() && other->position < hit.position;
}

bool is_raised(const Hit& hit, const Tracebacks& tracebacks) {
  // One that ends at its colon is a line of code, or like the others only wraps the true one.
  static const RE2 wrapper(
      R"(^$|:$|Caught \w+ in (?:replica|DataLoader)|root error\(s\) found|in user code)",
      RE2::Latin1);
  // People often paste the last line of a traceback alone.
  static const RE2 line_start(R"((?:[>`" ]|\[rank\d+\]:)*[\w.]*|.*(?:F |\[F)\S*tensorflow.*)",
                              RE2::Latin1);
  return !RE2::PartialMatch(exception_text(hit), wrapper) && !is_in_listing(hit) &&
         !comes_soon_after(hit, tracebacks.ignored) &&
         (comes_soon_after(hit, tracebacks.frames) || RE2::FullMatch(hit.before, line_start));
}

// A rule knows it if a signature begins in its name or its message. Where a message ends cannot be
// seen, and other processes' errors follow it closely, so those have to begin on its own line.
bool is_known(const Hit& hit, Position next, const std::map<Position, Depth>& errors) {
  static const RE2 of_a_backend("(?i)nccl|gloo|c10d|collective|Dist[A-Z]", RE2::Latin1);
  const std::string text = exception_text(hit);
  const Position line_end =
      moved(hit.position,
            std::ssize(squeeze_expression(text.substr(std::min(text.find(':'), text.size())))));
  const Depth shallowest = RE2::PartialMatch(text, of_a_backend) ? Depth::vague : Depth::symptom;
  return std::any_of(
      errors.lower_bound(moved(hit.position, -kLongestName)),
      errors.upper_bound(moved(hit.position, kLongestMessage)), [&](const auto& error) {
        return error.first < line_end || (error.second <= shallowest && error.first < next);
      });
}

}  // namespace

std::string exception_text(const Hit& hit) {
  static const RE2 named(
      R"((\b(?:[A-Z]\w*Error|\w*Exception) ?(?:\(see above for traceback\))?:.*|AssertionError$)"
      R"(|(?:what\(\)|Check failed|Non-OK-status|\(0\) [A-Z][A-Za-z_ ]+):.*))",
      RE2::Latin1);
  std::string text;
  RE2::PartialMatch(hit.evidence.text, named, &text);
  return text;
}

const Hit* first_unknown_exception(const Tracebacks& tracebacks,
                                   const std::map<Position, Depth>& errors) {
  std::map<int64_t, Position> first_errors;  // by file
  for (const auto& [position, depth] : errors) {
    if (depth != Depth::aftermath) first_errors.emplace(position.file, position);
  }
  for (const Hit& hit : tracebacks.endings) {
    const auto first = first_errors.find(hit.position.file);
    if (first != first_errors.end() && first->second < hit.position) continue;
    if (!is_raised(hit, tracebacks)) continue;
    const auto next =
        std::ranges::upper_bound(tracebacks.endings, hit.position, {}, &Hit::position);
    if (!is_known(
            hit,
            next == tracebacks.endings.end() ? Position{hit.position.file + 1} : next->position,
            errors))
      return &hit;
  }
  return nullptr;
}

}  // namespace abreast::engine::doctor
