#include "apps/doctor/signatures.h"

#include <re2/re2.h>

#include <algorithm>
#include <set>

namespace abreast::engine::doctor {
namespace {

// As in "there is no CUDA out of memory" or "if you see ...".
bool is_only_mentioned(const Hit& hit) {
  static const RE2 denial(
      R"((?i)(?:\b(?:no|not|never|without|avoid|prevent|unlike|if you|in case|used to|(?:is|was|do|did)n't)) [^.,:;]{0,30}$)",
      RE2::Latin1);
  return RE2::PartialMatch(hit.before, denial);
}

}  // namespace

bool is_in_listing(const Hit& hit) {
  static const RE2 numbered(
      R"(^(?:[ \x80-\xff]|-+>)*\d{1,5}[ \x80-\xff]{2,}(?:raise |assert |if |elif |except |warn|f?["']|#))",
      RE2::Latin1);
  return RE2::PartialMatch(hit.before, numbered);
}

Signatures::Signatures() {
  std::set<size_t> words;
  for (const Rule& rule : rules()) {
    for (const Signature& signature : rule.signatures) {
      words.insert(add(signature.words));
      if (!signature.needs.empty()) add(signature.needs);
      if (!signature.unless.empty()) add(signature.unless);
    }
  }
  for (size_t i = 0; i < expressions_.size(); ++i) seen_.push_back({!words.contains(i)});
}

size_t Signatures::add(std::string_view expression) {
  const auto [entry, is_new] = indices_.emplace(expression, expressions_.size());
  if (is_new) expressions_.push_back(expression);
  return entry->second;
}

const Signatures::Seen& Signatures::seen(std::string_view expression) const {
  return seen_[indices_.at(expression)];
}

bool Signatures::take(size_t expression, Hit hit) {
  if (is_in_listing(hit)) return false;
  Seen& own = seen_[expression];
  if (!own.is_condition) own.sightings.push_back({hit.position, hit.evidence.line});
  if (!own.best || (is_only_mentioned(*own.best) && !is_only_mentioned(hit)))
    own.best = std::move(hit);
  return !own.is_condition;
}

bool Signatures::counts(const Signature& signature, const HasPassed& has_passed) const {
  const Seen& own = seen(signature.words);
  return own.best && (signature.needs.empty() || seen(signature.needs).best) &&
         (signature.unless.empty() || !seen(signature.unless).best) &&
         !(signature.may_pass &&
           std::ranges::all_of(own.sightings, has_passed, &Sighting::position));
}

std::map<Position, Depth> Signatures::conclude(const HasPassed& has_passed,
                                               Findings& findings) const {
  std::map<Position, Depth> errors;
  for (const Rule& rule : rules()) {
    std::map<std::pair<Certainty, Position>, const Hit*> candidates;
    std::set<std::pair<int64_t, int64_t>> lines;
    for (const Signature& signature : rule.signatures) {
      if (!counts(signature, has_passed)) continue;
      const Seen& own = seen(signature.words);
      const Certainty certainty =
          is_only_mentioned(*own.best) ? Certainty::guess : signature.certainty;
      candidates.emplace(std::pair(certainty, own.best->position), &*own.best);
      for (const auto& [position, line] : own.sightings) {
        lines.emplace(position.file, line);
        if (rule.severity == Severity::error) errors.emplace(position, rule.depth);
      }
    }
    if (candidates.empty()) continue;
    const auto& [key, hit] = *candidates.begin();
    Finding& finding = findings.add(rule.code, hit->evidence);
    std::tie(finding.certainty, finding.position) = key;
    finding.count = std::ssize(lines);
  }
  return errors;
}

}  // namespace abreast::engine::doctor
