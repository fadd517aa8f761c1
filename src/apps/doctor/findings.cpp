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
  Finding finding{&*rule, std::move(evidence), fmt::vformat(rule->message, arguments),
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
  std::ranges::stable_sort(sorted, {}, [](const Finding& finding) {
    return std::pair(finding.rule->severity, finding.rule);
  });
  return sorted;
}

bool Findings::has_error() const {
  return std::ranges::any_of(
      all_, [](const Finding& finding) { return finding.rule->severity == Severity::error; });
}

}  // namespace abreast::engine::doctor
