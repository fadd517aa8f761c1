#include "apps/doctor/output.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

const char* severity_of(const Finding& finding) {
  return std::array{"error", "warning", "note"}.at(static_cast<size_t>(finding.severity));
}

std::string finding_text(const Finding& finding) {
  const auto& [file, line, evidence] = finding.evidence;
  const Rule& rule = *finding.rule;
  std::string place = file.empty() ? "" : file + (line > 0 ? fmt::format(":{}: ", line) : ": ");
  if (rule.code == "shows") return fmt::format("{}note: {}\n", place, finding.message);
  std::string text =
      fmt::format("{}{}: {} [{}, {}{}]\n", place, severity_of(finding), finding.message, rule.code,
                  finding.certainty == Certainty::certain ? "certain" : "a guess",
                  finding.count > 1 ? fmt::format(", {} times", format_count(finding.count)) : "");
  if (!evidence.empty()) text += fmt::format("  evidence: {}\n", evidence);
  return text + fmt::format("  fix: {}\n", finding.fix);
}

std::string links_text(const std::vector<LinkTime>& links) {
  std::string text;
  const LinkTime* last = nullptr;
  for (const LinkTime& link : links) {
    if (last == nullptr || last->transport != link.transport || last->devices != link.devices ||
        last->is_all_reduce != link.is_all_reduce) {
      text += fmt::format("\n{}, {} {}\n{:>10} {:>12} {:>14} {:>14}\n", link.transport,
                          link.is_all_reduce ? "all-reduce over" : "exchange between",
                          list_some(link.devices), "size", "latency", "algorithm", "bus");
    }
    text += fmt::format("{:>10} {:>9.1f} us {:>9.3f} GB/s {:>9.3f} GB/s\n",
                        format_bytes(link.bytes), 1e6 * link.seconds,
                        link.algorithm_bandwidth() / 1e9, link.bus_bandwidth() / 1e9);
    last = &link;
  }
  return text;
}

// A key is followed by its colon, and a name follows its key.
std::string mended(std::string line, const Finding& finding) {
  const std::string& wrong = finding.wrong_word;
  const bool is_key = finding.rule->code == "misspelled-field";
  for (size_t place = line.find(wrong); place != std::string::npos;
       place = line.find(wrong, place + 1)) {
    const size_t after = line.find_first_not_of("\"' ", place + wrong.size());
    const size_t before = place == 0 ? std::string::npos : line.find_last_not_of("\"' ", place - 1);
    const bool is_it =
        is_key ? after != std::string::npos && line[after] == ':' &&
                     (place == 0 || std::isalnum(static_cast<unsigned char>(line[place - 1])) == 0)
               : before != std::string::npos &&
                     line.substr(0, line.find_last_not_of("\"': ", before) + 1).ends_with("name");
    if (is_it) return line.replace(place, wrong.size(), finding.right_word);
  }
  return line;
}

std::string unified_diff(const std::string& file, const std::vector<std::string>& before,
                         const std::vector<std::string>& after) {
  constexpr size_t kContext = 3;
  const auto marked = [](char mark, const std::string& line) {
    return mark + line + (line.ends_with('\n') ? "" : "\n\\ No newline at end of file\n");
  };
  std::string text;
  for (size_t first = 0; first < before.size(); ++first) {
    if (before[first] == after[first]) continue;
    size_t last = first;
    for (size_t i = first; i < before.size() && i <= last + 2 * kContext; ++i)
      last = before[i] == after[i] ? last : i;
    const size_t begin = first - std::min(first, kContext);
    const size_t end = std::min(before.size(), last + kContext + 1);
    text += fmt::format("@@ -{0},{1} +{0},{1} @@\n", begin + 1, end - begin);
    for (size_t i = begin; i < end; ++i)
      text += before[i] == after[i] ? marked(' ', before[i])
                                    : marked('-', before[i]) + marked('+', after[i]);
    first = last;
  }
  return text.empty() ? "" : fmt::format("--- {0}\t\n+++ {0}\t\n{1}", file, text);
}

}  // namespace

std::string diagnosis_text(const Diagnosis& diagnosis) {
  std::string text;
  for (const Finding& finding : diagnosis.findings.sorted()) text += finding_text(finding);
  return printable(text + links_text(diagnosis.links));
}

std::string diagnosis_json(const Diagnosis& diagnosis) {
  Json json{{"findings", Json::array()}, {"links", Json::array()}};
  for (const Finding& finding : diagnosis.findings.sorted()) {
    json["findings"].push_back({{"code", finding.rule->code},
                                {"severity", severity_of(finding)},
                                {"file", finding.evidence.file},
                                {"line", finding.evidence.line},
                                {"message", finding.message},
                                {"fix", finding.fix},
                                {"evidence", finding.evidence.text},
                                {"certain", finding.certainty == Certainty::certain},
                                {"count", finding.count}});
  }
  for (const LinkTime& link : diagnosis.links) {
    json["links"].push_back({{"transport", link.transport},
                             {"operation", link.is_all_reduce ? "all_reduce" : "exchange"},
                             {"devices", link.devices},
                             {"bytes", link.bytes},
                             {"seconds", link.seconds},
                             {"algorithm_bytes_per_second", link.algorithm_bandwidth()},
                             {"bus_bytes_per_second", link.bus_bandwidth()}});
  }
  return to_pretty(json);
}

std::string diagnosis_patch(const Diagnosis& diagnosis) {
  std::string patch;
  for (const auto& [file, text] : diagnosis.originals) {
    if (text.empty())
      throw bad_input("a patch cannot apply to {}, which is in UTF-16 or over 1 MiB", file)
          .with_hint("save the manifest alone, as UTF-8");
    std::vector<std::string> before;
    for (size_t begin = 0; begin < text.size(); begin += before.back().size())
      before.push_back(
          text.substr(begin, std::min(text.find('\n', begin), text.size()) + 1 - begin));
    std::vector<std::string> after = before;
    for (const Finding& finding : diagnosis.findings.sorted()) {
      if (finding.wrong_word.empty() || finding.evidence.file != file) continue;
      std::string& line = after.at(finding.evidence.line - 1);
      // A line may have the word many times, but one that is part of its mended form would never
      // end.
      const bool would_recur = finding.right_word.find(finding.wrong_word) != std::string::npos;
      for (std::string next; (next = mended(line, finding)) != line;) {
        line = next;
        if (would_recur) break;
      }
    }
    patch += unified_diff(file, before, after);
  }
  return patch;
}

}  // namespace abreast::engine::doctor
