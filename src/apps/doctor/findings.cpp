#include "apps/doctor/findings.h"

#include <algorithm>

#include "base/error.h"

namespace abreast::engine::doctor {

Finding& Findings::add_formatted(std::string_view code, Evidence evidence,
                                 fmt::format_args arguments) {
  constexpr int64_t kMostOfARule = 100;
  const auto rule = std::ranges::find(rules(), code, &Rule::code);
  if (rule == rules().end()) throw internal_error("there is no rule {}", code);
  ++total_;
  Finding finding{&*rule,
                  rule->severity,
                  rule->certainty,
                  std::move(evidence),
                  fmt::vformat(rule->message, arguments),
                  fmt::vformat(rule->fix, arguments)};
  int64_t alike = 0;
  for (Finding& earlier : all_) {
    if (earlier.rule != finding.rule) continue;
    // Each line that a patch would change stays apart.
    const bool is_same_place = earlier.evidence.line == finding.evidence.line &&
                               earlier.evidence.file == finding.evidence.file;
    const bool is_repeat =
        earlier.message == finding.message && (earlier.wrong_word.empty() || is_same_place);
    if (!is_repeat && ++alike < kMostOfARule) continue;
    earlier.count += is_repeat && is_same_place && !earlier.wrong_word.empty() ? 0 : 1;
    return earlier;
  }
  return all_.emplace_back(std::move(finding));
}

std::vector<Finding> Findings::sorted() const {
  std::vector<Finding> sorted = all_;
  Depth deepest = Depth::aftermath;
  for (const Finding& finding : all_) {
    if (finding.severity == Severity::error) deepest = std::min(deepest, finding.rule->depth);
  }
  for (Finding& finding : sorted) {
    if (finding.rule->depth >= Depth::vague && finding.rule->depth > deepest)
      finding.severity = Severity::note;
  }
  std::ranges::stable_sort(sorted, {}, [](const Finding& finding) {
    const Rule& rule = *finding.rule;
    // One cause can bring on another, so their order in the logs matters.
    const bool is_cause = rule.depth == Depth::cause;
    return std::tuple(finding.severity, rule.depth,
                      is_cause ? finding.certainty : Certainty::certain,
                      is_cause ? finding.position : Position(), &rule);
  });
  return sorted;
}

bool Findings::has_error() const {
  return std::ranges::any_of(
      all_, [](const Finding& finding) { return finding.severity == Severity::error; });
}

}  // namespace abreast::engine::doctor
