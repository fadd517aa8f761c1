#include "apps/doctor/rules.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

// Between findings that nothing else sets apart, this order decides.
constexpr std::array kRuleFiles{
#include "apps/doctor/rules/manifests.inc"
    ,
#include "apps/doctor/rules/gpus.inc"
    ,
#include "apps/doctor/rules/resources.inc"
    ,
#include "apps/doctor/rules/launchers.inc"
    ,
#include "apps/doctor/rules/network.inc"
    ,
#include "apps/doctor/rules/collectives.inc"
    ,
#include "apps/doctor/rules/pytorch.inc"
    ,
#include "apps/doctor/rules/sharding.inc"
    ,
#include "apps/doctor/rules/tensorflow.inc"
    ,
#include "apps/doctor/rules/endings.inc"
    ,
#include "apps/doctor/rules/hosts.inc"
    ,
#include "apps/doctor/rules/notes.inc"
};

// Takes from the text what comes before the separator, and the separator.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

Rule read_heading(std::string_view words) {
  constexpr std::array kSeverities{"error", "warning", "note"};
  constexpr std::array kDepths{"setup", "cause", "symptom", "vague", "aftermath"};
  Rule rule{.code = take_until(words, ' ')};
  while (!words.empty()) {
    const std::string_view word = take_until(words, ' ');
    if (const auto* found = std::ranges::find(kSeverities, word); found != kSeverities.end()) {
      rule.severity = static_cast<Severity>(found - kSeverities.begin());
    } else if (const auto* depth = std::ranges::find(kDepths, word); depth != kDepths.end()) {
      rule.depth = static_cast<Depth>(depth - kDepths.begin());
    } else if (word == "guess") {
      rule.certainty = Certainty::guess;
    } else {
      throw internal_error("the rule {} cannot be '{}'", rule.code, word);
    }
  }
  return rule;
}

void read_entry(std::string_view key, std::string_view value, Rule& rule) {
  if (key == "message") {
    rule.message = value;
  } else if (key == "fix") {
    rule.fix = value;
  } else if (key == "certain") {
    rule.signatures.push_back({value, Certainty::certain});
  } else if (key == "guess" || key == "passing") {
    rule.signatures.push_back({value, Certainty::guess, key == "passing"});
  } else if ((key == "needs" || key == "unless") && !rule.signatures.empty()) {
    (key == "needs" ? rule.signatures.back().needs : rule.signatures.back().unless) = value;
  } else if (key != "log" && key != "not") {  // those are the tests'
    throw internal_error("the rule {} cannot have '{}' there", rule.code, key);
  }
}

std::vector<Rule> read_rules() {
  std::vector<Rule> all;
  for (std::string_view text : kRuleFiles) {
    while (!text.empty()) {
      std::string_view line = trim(take_until(text, '\n'));
      if (line.empty() || line.starts_with('#')) continue;
      const std::string_view key = take_until(line, ':');
      if (key == "rule") {
        all.push_back(read_heading(trim(line)));
      } else {
        read_entry(key, trim(line), all.at(all.size() - 1));
      }
    }
  }
  for (Rule& rule : all) {
    if (!rule.fix.starts_with('=')) continue;
    const auto other = std::ranges::find(all, trim(rule.fix.substr(1)), &Rule::code);
    if (other == all.end()) throw internal_error("the fix of {} names no rule", rule.code);
    rule.fix = other->fix;
  }
  return all;
}

}  // namespace

std::span<const Rule> rules() {
  static const std::vector<Rule> all = read_rules();
  return all;
}

}  // namespace abreast::engine::doctor
