#include "apps/doctor/tables.h"

#include <fmt/ranges.h>
#include <re2/re2.h>

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "agent/cluster/tf_config.h"
#include "apps/doctor/hardware_text.h"
#include "apps/doctor/scanner.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

struct Match {
  Evidence evidence;
  std::vector<std::string> captures;
};

// All the lines as one, with single spaces, since that is how some arrive.
class Joined {
 public:
  Joined(const std::vector<Line>& lines, std::string file) : file_(std::move(file)) {
    // Lines of one great length were most likely broken there by a terminal, unless they are a
    // table's.
    std::map<size_t, int> lengths;
    for (const Line& line : lines) ++lengths[line.text.size()];
    const size_t width =
        lengths.empty() || lengths.rbegin()->second < 2 ? 0 : lengths.rbegin()->first;
    for (const Line& line : lines) {
      starts_.emplace_back(text_.size(), line.number);
      for (const char c :
           line.text + (line.text.size() == width && width >= 40 && width % 10 == 0 ? "" : " ")) {
        const bool is_space = static_cast<unsigned char>(c) <= ' ';
        if (!is_space || !text_.ends_with(' ')) text_ += is_space ? ' ' : c;
      }
    }
  }

  const std::string& text() const { return text_; }

  Evidence evidence(size_t begin, size_t size) const {
    const auto after =
        std::ranges::upper_bound(starts_, begin, {}, &std::pair<size_t, int64_t>::first);
    return {file_, (after - 1)->second,
            std::string(trim(text_.substr(begin, std::min<size_t>(size, 200))))};
  }

  std::vector<Match> find(const char* expression) const {
    const RE2 pattern(expression, RE2::Latin1);
    std::vector<re2::StringPiece> parts(1 + pattern.NumberOfCapturingGroups());
    std::vector<Match> hits;
    for (size_t from = 0; hits.size() < Scanner::kMostHits &&
                          pattern.Match(text_, from, text_.size(), RE2::UNANCHORED, parts.data(),
                                        std::ssize(parts));) {
      const size_t begin = parts[0].data() - text_.data();
      from = begin + parts[0].size();
      hits.push_back({evidence(begin, parts[0].size()), {parts.begin() + 1, parts.end()}});
    }
    return hits;
  }

 private:
  std::string file_;
  std::string text_;
  std::vector<std::pair<size_t, int64_t>> starts_;  // of each line, with its number
};

struct SmiRow {
  std::string name;
  double power = 1;  // as a part of its cap
  int64_t used = 0;  // MiB
  int64_t total = 0;
  int64_t load = 0;
};

int64_t whole(const std::string& text) {
  return parse_number<int64_t>(text).value_or(0);
}

void judge_loads(const std::map<int64_t, SmiRow>& cards, const Evidence& evidence,
                 Findings& findings) {
  std::vector<int64_t> busy;
  std::vector<int64_t> idle;
  bool are_held = true;
  std::vector<int64_t> full;
  size_t empty = 0;
  size_t spinning = 0;
  for (const auto& [index, card] : cards) {
    if (card.load >= 20) busy.push_back(index);
    if (card.load <= 5) idle.push_back(index);
    are_held &= card.used >= 100;
    spinning += card.load >= 99 && card.power < 0.4 ? 1 : 0;
    if (card.used >= card.total - card.total / 10) full.push_back(index);
    empty += card.used < card.total / 10 ? 1 : 0;
  }
  if (cards.size() < 2) return;
  if (spinning > 1 && spinning + idle.size() == cards.size())
    findings.add("gpus-spinning", evidence);
  if (busy.empty() && full.size() == 1 && empty + 1 == cards.size())
    findings.add("one-gpu-full", evidence, full.front());
  if (busy.size() != 1 || idle.size() + 1 != cards.size()) return;
  findings.add("one-gpu-works", evidence, busy.front(),
               fmt::format("{} {}", fmt::join(idle, ", "), idle.size() > 1 ? "are" : "is"),
               are_held ? ", though all hold memory" : "");
}

void read_cards(const Joined& text, Findings& findings) {
  const std::vector<Match> hits = text.find(
      R"(\| (\d+) ([^|]{3,40}?) (?:On|Off) ?\|[^|]*\|[^|]*\| ?\|[^|]*?(?:(\d+)W / (\d+)W ?)?\| ?(\d+)MiB / (\d+)MiB ?\| ?(\d+|N/A)%?)");
  std::map<int64_t, SmiRow> cards;
  for (const auto& [evidence, cells] : hits) {
    const double power = whole(cells[3]) > 0 ? static_cast<double>(whole(cells[2])) /
                                                   static_cast<double>(whole(cells[3]))
                                             : 1;
    const SmiRow seen{cells[1], power, whole(cells[4]), whole(cells[5]),
                      cells[6] == "N/A" ? 10 : whole(cells[6])};
    // Of several snapshots, the busiest counts.
    SmiRow& card = cards.emplace(whole(cells[0]), seen).first->second;
    if (std::tie(seen.load, seen.power) > std::tie(card.load, card.power)) card = seen;
  }
  if (cards.empty()) return;
  std::vector<std::string> names;
  names.reserve(cards.size());
  for (const auto& [index, card] : cards)
    names.push_back(fmt::format("{} of {} MiB", card.name, format_count(card.total)));
  const std::vector<Match> driver = text.find(R"(Driver Version: ([\d.]+))");
  findings.add("shows", hits.front().evidence,
               "nvidia-smi lists " + count_alike(names) +
                   (driver.empty() ? "" : ", with driver " + driver[0].captures[0]));
  judge_loads(cards, hits.front().evidence, findings);
}

void read_processes(const Joined& text, Findings& findings) {
  const std::vector<Match> hits =
      text.find(R"(\| (\d+) (?:(?:N/A|\d+) (?:N/A|\d+) )?(\d+) C [^|]{1,80}?MiB)");
  std::map<std::string, std::set<int64_t>> gpus;  // by process
  for (const Match& hit : hits) gpus[hit.captures[1]].insert(whole(hit.captures[0]));
  const auto strays = std::ranges::count_if(
      gpus, [](const auto& entry) { return entry.second.size() == 2 && entry.second.contains(0); });
  if (strays > 0 && gpus.size() > 1) findings.add("all-on-gpu-0", hits.front().evidence, strays);
}

// NVLink, and PCIe below one host bridge (PIX, PXB, PHB), can carry peer-to-peer transfers.
void read_topology(const Joined& text, Findings& findings) {
  const std::vector<Match> rows =
      text.find(R"(GPU(\d+)((?: (?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)){2,}))");
  std::vector<std::vector<bool>> linked;
  for (const Match& row : rows) {
    if (whole(row.captures[0]) != std::ssize(linked)) break;
    std::vector<bool>& own = linked.emplace_back();
    for (const std::string& link : split(trim(row.captures[1]), ' '))
      own.push_back(link.starts_with("NV") || link.starts_with('P'));
  }
  if (linked.empty()) return;
  const std::string apart = islands(linked);
  apart.empty() ? findings.add("shows", rows[0].evidence,
                               fmt::format("peer-to-peer links join all {} GPUs", linked.size()))
                : findings.add("peer-islands", rows[0].evidence, apart);
}

void read_nodes(const Joined& text, Findings& findings) {
  const std::vector<Match> nodes =
      text.find(R"((\S+) ((?:Not)?Ready(?:,SchedulingDisabled)?|Unknown) \S+ \d\w* v\d)");
  std::vector<std::string> states;
  for (const auto& [evidence, cells] : nodes) {
    states.push_back(cells[1]);
    if (cells[1] != "Ready") findings.add("node-not-ready", evidence, cells[0]);
  }
  if (!nodes.empty())
    findings.add("shows", nodes[0].evidence, "the cluster's nodes are " + count_alike(states));
  // With a column of its own for GPUs.
  for (const Match& table :
       text.find(R"(NAME GPUS? ((?:[a-z0-9][\w.-]* (?:\d+|<none>)(?: |$))+))")) {
    const std::vector<std::string> words = split(trim(table.captures[0]), ' ');
    std::vector<std::string> parts;
    for (size_t i = 0; i + 1 < words.size(); i += 2)
      parts.push_back(fmt::format("{} has {}", words[i], format_count(whole(words[i + 1]), "GPU")));
    findings.add("shows", table.evidence, list_some(parts, 16));
  }
}

// The object around a place, as JSON; it may have been printed by Python, or quoted for a shell.
std::string object_around(std::string_view text, size_t place) {
  constexpr size_t kFarthest = 1 << 16;
  size_t begin = place;
  for (int depth = 1; depth > 0; depth -= nesting_of(text[--begin])) {
    if (begin == 0 || place - begin > kFarthest) return "";
  }
  std::string json;
  int depth = 0;
  for (const char c : text.substr(begin, kFarthest)) {
    if (c != '\\' && c != ' ') json += c == '\'' ? '"' : c;
    depth += c == '{' ? 1 : 0;
    if (c == '}' && --depth == 0) return json;
  }
  return "";
}

void read_tf_configs(const Joined& text, Findings& findings) {
  static const RE2 key(R"(["']cluster\\?["'] ?: ?\{)", RE2::Latin1);
  re2::StringPiece found;
  size_t from = 0;
  for (int count = 0;
       count < 64 && key.Match(text.text(), from, text.text().size(), RE2::UNANCHORED, &found, 1);
       ++count) {
    from = found.data() - text.text().data() + 1;
    const std::string json = object_around(text.text(), from - 1);
    if (!Json::accept(json)) continue;  // code that makes one, perhaps
    const Evidence evidence = text.evidence(from - 1, json.size());
    try {
      const Cluster cluster = read_tf_config(json);
      if (!cluster.bystander.empty())
        findings.add("shows", evidence, "a TF_CONFIG for a task that does not train");
      if (cluster.task_names.empty()) continue;
      findings.add("shows", evidence,
                   fmt::format("a TF_CONFIG of {}: {}", format_count(cluster.size, "replica"),
                               list_some(cluster.task_names)));
      if (!cluster.task_names.front().starts_with("worker") && cluster.size > 1 &&
          json.find("\"ps\"") == std::string::npos)
        findings.add("chief-trains", evidence, cluster.size);
    } catch (const Error& error) {
      findings.add("tf-config-invalid", evidence, error.what());
    }
  }
}

}  // namespace

void read_tables(const std::vector<Line>& lines, const std::string& file, Findings& findings) {
  const Joined text(lines, file);
  for (const auto read : {read_cards, read_processes, read_topology, read_nodes, read_tf_configs})
    read(text, findings);
}

}  // namespace abreast::engine::doctor
