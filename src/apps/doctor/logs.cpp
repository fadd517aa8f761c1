#include "apps/doctor/logs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include <re2/re2.h>
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

size_t number_in(std::string text) {
  std::erase(text, ' ');
  return parse_number<size_t>(text).value_or(0);
}

const std::vector<const Rule*>& signed_rules() {
  static const std::vector<const Rule*> all = [] {
    std::vector<const Rule*> found;
    for (const Rule& rule : rules()) {
      if (!rule.signature.empty()) found.push_back(&rule);
    }
    return found;
  }();
  return all;
}

}  // namespace

const std::vector<std::pair<Logs::Sign, std::string_view>>& Logs::signs() {
  static const std::vector<std::pair<Sign, std::string_view>> all{
      {Sign::card,
       R"(Found device (\d+) with properties:.{0,200}?name: (.{1,60}?) (?:major|computeCapability):)"},
      {Sign::card, R"(device:GPU:(\d+) with \d+ MB memory.{0,60}?name: (.{1,60}?), pci bus id)"},
      {Sign::visible, R"(Adding visible gpu devices: (\d(?:,\d{1,2})*))"},
      {Sign::peers, R"(\] (\d{1,2}): ([NY]{2,}))"},
      {Sign::job, R"(Initialize GrpcChannelCache for job (\w+) -> \{.{0,0}([^}]{1,1000})\})"},
      {Sign::ranks, R"(n[rR]anks (\d+) (?:cudaDev|nNodes))"},
      {Sign::strategy,
       R"(Strategy(?:V\d)?(?:\(| with | eagerly)|Distribute Coordinator|CollectiveReduce|Reduce to /|multi_gpu_model\(|_all_reduce|NCCL (?:INFO|WARN|version)|horovodrun -|/horovod/|hvd\.|\]<std(?:out|err)>|GrpcChannelCache)"},
      {Sign::bus, R"((?:pciBusID|pci bus id): ([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}))"},
      {Sign::rank, R"(\[\d+,(\d+)\]<std(?:out|err)>)"},
      {Sign::rank, R"(# Rank (\d+) (?:Group|Pid|on))"},
      {Sign::interrupt, "KeyboardInterrupt"},
      {Sign::collective_strategy,
       "MultiWorkerMirroredStrategy|CollectiveAllReduce|CollectiveReduce"},
      {Sign::interface, R"((?:Using interface|: Using) (?:\[0\])?(lo|docker0):)"},
      {Sign::no_connection,
       "Connection (?:timed out|refused)|No route to host|unhandled system error"},
      {Sign::watchdog,
       R"(Rank (\d+)\] Watchdog caught collective operation timeout: WorkNCCL\(((?:SeqNum=\d+, )?OpType=\w+(?:, NumelIn=\d+)?))"},
      {Sign::start,
       R"(Created (?:TensorFlow )?device|Successfully opened dynamic library|Started server with target|Init COMPLETE|NCCL version|NCCL INFO|Epoch 1/|Graph was finalized|# Using devices)"},
      {Sign::progress,
       R"([Ll]oss['"]?[:=] ?-?\d|loss \d+\.\d|s/step|\dit/s|\ds/it|\d float (?:sum|none)|samples/s|(?:img|images|examples)/sec|global_step/sec|ETA: \d|Epoch (?:[2-9]|\d\d+)/|samples a second|Avg bus bandwidth)"},
      {Sign::failure,
       R"(Traceback \(most recent call last\)|Segmentation fault|core dumped|NCCL WARN|terminate called|Check failed)"},
      {Sign::framework,
       R"(tensorflow/\w+/|(?:INFO|WARNING):tensorflow|\[c10d\]|torch[./]distributed|ProcessGroup(?:NCCL|Gloo)|NCCL INFO|horovodrun|NAME READY STATUS|samples a second|batch [\d,]+ (?:= [\d,]+ on|through))"},
  };
  return all;
}

std::vector<std::string_view> Logs::expressions() {
  std::vector<std::string_view> all;
  for (const auto& [sign, expression] : signs()) all.push_back(expression);
  for (const Rule* rule : signed_rules()) all.push_back(rule->signature);
  return all;
}

Logs::Logs(Findings& findings) : findings_(findings), scanner_(expressions()) {}

void Logs::begin(const std::string& file) {
  has_recognised_ = false;
  scanner_.begin(file, [this](size_t expression, Hit hit) { take(expression, std::move(hit)); });
}

void Logs::take(size_t expression, Hit hit) {
  if (expression >= signs().size()) {
    const Rule& rule = *signed_rules()[expression - signs().size()];
    findings_.add(rule.code, std::move(hit.evidence));
    has_cause_ |= rule.severity == Severity::error;
    has_recognised_ = true;
    return;
  }
  const Sign sign = signs()[expression].first;
  // Prose and any other program's output may have these.
  has_recognised_ |= sign != Sign::strategy && sign != Sign::collective_strategy &&
                     sign != Sign::no_connection && sign != Sign::failure && sign != Sign::peers &&
                     sign != Sign::interrupt;
  const bool is_each_wanted =
      !hit.captures.empty() || sign == Sign::start || sign == Sign::progress;
  if (Hits& hits = hits_[sign]; hits.empty() || is_each_wanted) hits.push_back(std::move(hit));
}

// What comes before a log's start-up is a model being loaded, or prose; as is what is in backticks.
bool Logs::has_stepped() {
  static const RE2 quoted(R"(`[^`]{0,60}(?:[Ll]oss|/s|ETA)[^`]{0,60}`)", RE2::Latin1);
  std::map<std::string, int64_t> starts;
  for (const Hit& hit : hits_[Sign::start]) starts.emplace(hit.evidence.file, hit.evidence.line);
  const auto is_step = [&](const Hit& hit) {
    return hit.evidence.line >= starts[hit.evidence.file] &&
           !RE2::PartialMatch(hit.evidence.text, quoted);
  };
  return std::ssize(hits_[Sign::progress]) >= Scanner::kMostHits ||
         std::ranges::any_of(hits_[Sign::progress], is_step);
}

// Where each process has one card, each calls its own GPU 0.
size_t Logs::count_gpus_of_processes() {
  std::set<std::string> buses;
  for (const Hit& hit : hits_[Sign::bus]) buses.insert(hit.captures[0]);
  size_t count = buses.size();
  for (const Hit& hit : hits_[Sign::rank]) count = std::max(count, 1 + number_in(hit.captures[0]));
  for (const Hit& hit : hits_[Sign::ranks]) count = std::max(count, number_in(hit.captures[0]));
  return count;
}

// Returns the most GPUs that one process had.
size_t Logs::conclude_hardware() {
  std::map<std::string, std::map<size_t, std::string>> cards;  // by file and index
  std::map<std::string, Evidence> firsts;
  for (const Hit& hit : hits_[Sign::card]) {
    cards[hit.evidence.file].emplace(number_in(hit.captures[0]), hit.captures[1]);
    firsts.emplace(hit.evidence.file, hit.evidence);
  }
  size_t most = 0;
  for (const auto& [file, own] : cards) {
    std::vector<std::string> names;
    for (const auto& [index, name] : own) names.push_back(name);
    findings_.add("shows", firsts[file], "TensorFlow found " + count_alike(names));
    most = std::max(most, names.size());
  }
  for (const Hit& hit : hits_[Sign::visible])
    most = std::max<size_t>(most, 1 + std::ranges::count(hit.captures[0], ','));
  if (most > 1 && !has(Sign::strategy))
    findings_.add("no-strategy",
                  hits_[has(Sign::visible) ? Sign::visible : Sign::card].front().evidence, most);
  return most;
}

void Logs::conclude_peers() {
  std::vector<std::vector<bool>> linked;
  Evidence first;
  for (const Hit& hit : hits_[Sign::peers]) {
    if (number_in(hit.captures[0]) == 0)
      std::tie(linked, first) = std::pair(decltype(linked)(), hit.evidence);
    if (number_in(hit.captures[0]) != linked.size()) continue;
    std::vector<bool>& row = linked.emplace_back();
    for (const char c : hit.captures[1]) {
      if (c != ' ') row.push_back(c == 'Y');
    }
    if (linked.size() != linked.front().size()) continue;
    const std::string apart = islands(linked);
    apart.empty() ? findings_.add("shows", first,
                                  fmt::format("peer-to-peer links join all {} GPUs", linked.size()))
                  : findings_.add("peer-islands", first, apart);
  }
}

// Returns how many tasks it has.
size_t Logs::conclude_cluster() {
  std::map<std::string, size_t> jobs;
  for (const Hit& hit : hits_[Sign::job])
    jobs[hit.captures[0]] = std::ranges::count(hit.captures[1], '>');
  size_t tasks = 0;
  std::vector<std::string> parts;
  for (const auto& [name, count] : jobs) {
    parts.push_back(fmt::format("{} {}", count, name));
    tasks += count;
  }
  if (jobs.empty()) return 0;
  const Evidence& evidence = hits_[Sign::job].front().evidence;
  findings_.add("shows", evidence, fmt::format("a cluster of {}", fmt::join(parts, " and ")));
  const size_t chiefs = jobs["chief"] + jobs["master"];
  if (chiefs > 0 && (has(Sign::collective_strategy) || jobs["ps"] == 0))
    findings_.add("chief-trains", evidence, chiefs + jobs["worker"]);
  return tasks;
}

void Logs::conclude_watchdogs() {
  std::map<size_t, std::string> firsts;  // by rank
  for (const Hit& hit : hits_[Sign::watchdog])
    firsts.emplace(number_in(hit.captures[0]), hit.captures[1]);
  std::set<std::string> calls;
  std::vector<std::string> parts;
  for (const auto& [rank, call] : firsts) {
    std::string plain = call;
    std::erase(plain, ' ');
    if (calls.insert(plain).second) parts.push_back(fmt::format("rank {} in ({})", rank, call));
  }
  if (calls.empty()) return;
  const Evidence& evidence = hits_[Sign::watchdog].front().evidence;
  calls.size() > 1 ? findings_.add("ranks-differ", evidence, list_some(parts, 4))
                   : findings_.add("collective-timeout", evidence);
  has_cause_ = true;
}

void Logs::conclude_silence(size_t gpus, size_t tasks) {
  if (!has(Sign::start) || has_stepped() || has_cause_) return;
  if (has(Sign::failure) && !has(Sign::interrupt)) return;
  const Evidence& last = hits_[Sign::start].back().evidence;
  if (gpus > 1) findings_.add("stops-on-several-gpus", last, gpus);
  if (tasks > 1) findings_.add("stops-in-cluster", last);
  if (gpus == 1 && tasks < 2) findings_.add("stops-on-one-gpu", last);
}

void Logs::conclude() {
  const size_t gpus = std::max(conclude_hardware(), count_gpus_of_processes());
  if (has(Sign::ranks))
    findings_.add(
        "shows", hits_[Sign::ranks].front().evidence,
        fmt::format("NCCL has {} ranks", number_in(hits_[Sign::ranks].front().captures[0])));
  conclude_peers();
  const size_t tasks = conclude_cluster();
  conclude_watchdogs();
  if (has(Sign::interface) && has(Sign::no_connection) && !has_stepped()) {
    const Hit& hit = hits_[Sign::interface].front();
    findings_.add("wrong-interface", hit.evidence, hit.captures[0]);
    has_cause_ = true;
  }
  conclude_silence(gpus, tasks);
}

std::string islands(const std::vector<std::vector<bool>>& linked) {
  std::vector<size_t> island(linked.size());
  std::iota(island.begin(), island.end(), 0);
  for (size_t a = 0; a < linked.size(); ++a) {
    for (size_t b = 0; b < std::min(linked.size(), linked[a].size()); ++b) {
      const auto [kept, merged] = std::minmax({island[a], island[b]});
      if (linked[a][b]) std::ranges::replace(island, merged, kept);
    }
  }
  std::map<size_t, std::vector<size_t>> members;
  for (size_t gpu = 0; gpu < island.size(); ++gpu) members[island[gpu]].push_back(gpu);
  std::vector<std::string> parts;
  parts.reserve(members.size());
  for (const auto& [first, own] : members)
    parts.push_back(fmt::format("{{{}}}", fmt::join(own, ",")));
  return parts.size() < 2 ? "" : fmt::format("the GPUs within each of {}", fmt::join(parts, " "));
}

std::string count_alike(const std::vector<std::string>& names) {
  std::map<std::string, int> counts;
  for (const std::string& name : names) ++counts[name];
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [name, count] : counts) parts.push_back(fmt::format("{} x {}", count, name));
  return list_some(parts);
}

}  // namespace abreast::engine::doctor
