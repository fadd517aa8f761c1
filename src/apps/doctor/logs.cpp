#include "apps/doctor/logs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include <re2/re2.h>
#include "apps/doctor/exceptions.h"
#include "apps/doctor/hardware_text.h"
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

constexpr int64_t kSoon = 4000;  // squeezed characters

size_t number_in(std::string text) {
  std::erase(text, ' ');
  return parse_number<size_t>(text).value_or(0);
}

// Ranks rightly differ in these, and also when they wait in different groups or at different steps.
bool must_agree(const std::string& call) {
  static const RE2 uneven("SEND|RECV|COALESCED|ALLTOALL|=GATHER|=SCATTER");
  return call.starts_with("SeqNum") && !RE2::PartialMatch(call, uneven);
}

}  // namespace

std::vector<std::string_view> Logs::expressions() const {
  std::vector<std::string_view> all;
  for (const auto& [sign, expression] : signs()) all.push_back(expression);
  all.insert(all.end(), signatures_.expressions().begin(), signatures_.expressions().end());
  return all;
}

Logs::Logs(Findings& findings)
    : findings_(findings), scanner_(expressions(), [this](size_t expression, Hit hit) {
        take(expression, std::move(hit));
      }) {}

void Logs::begin(const std::string& file) {
  has_recognised_ = false;
  scanner_.begin(file);
}

void Logs::scan(std::string_view piece) {
  scanner_.scan(piece);
  sizes_[scanner_.position().file] = scanner_.position().offset;
}

void Logs::take(size_t expression, Hit hit) {
  // Prose and any other program's output may have these.
  static const std::set common{
      Sign::strategy, Sign::collective_strategy, Sign::no_connection, Sign::failure,
      Sign::peers,    Sign::interrupt,           Sign::exception,     Sign::ignored_exception};
  static const std::set each_wanted{Sign::empty_bar,        Sign::rendezvous, Sign::start,
                                    Sign::progress,         Sign::frame,      Sign::exception,
                                    Sign::ignored_exception};
  if (expression >= signs().size()) {
    has_recognised_ |= signatures_.take(expression - signs().size(), std::move(hit));
    return;
  }
  const Sign sign = signs()[expression].first;
  has_recognised_ |= !common.contains(sign);
  if (Hits& hits = hits_[sign]; hits.empty() || !hit.captures.empty() || each_wanted.contains(sign))
    hits.push_back(std::move(hit));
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

// Only a file's first steps are known, so one that has more, and goes on for long, counts as all.
int64_t Logs::count_steps_after(Position position) {
  constexpr int64_t kLong = 200'000;
  const auto steps = std::ranges::equal_range(hits_[Sign::progress], position.file, {},
                                              [](const Hit& hit) { return hit.position.file; });
  if (std::ssize(steps) >= Scanner::kMostHits && sizes_[position.file] - position.offset > kLong)
    return std::ssize(steps);
  return steps.end() - std::ranges::upper_bound(steps, position, {}, &Hit::position);
}

bool Logs::has_passed(Position position) {
  const Hits& exceptions = hits_[Sign::exception];
  const auto next = std::ranges::lower_bound(exceptions, position, {}, &Hit::position);
  const bool fails_soon =
      next != exceptions.end() && next->position < Position{position.file, position.offset + kSoon};
  return !fails_soon && count_steps_after(position) > 0;
}

// Where each process has one card, each calls its own GPU 0.
size_t Logs::count_gpus_of_processes() {
  std::set<std::string> buses;
  for (const Hit& hit : hits_[Sign::bus]) buses.insert(hit.captures[0]);
  size_t count = buses.size();
  for (const Hit& hit : hits_[Sign::rank]) count = std::max(count, 1 + number_in(hit.captures[0]));
  for (const Hit& hit : hits_[Sign::ranks]) count = std::max(count, number_in(hit.captures[0]));
  if (has(Sign::processes))
    count = std::max(count, number_in(hits_[Sign::processes].back().captures[0]));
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
  std::set<std::string> numbers;  // in the sequence of collectives
  std::vector<std::string> parts;
  for (const auto& [rank, call] : firsts) {
    const std::string plain = squeeze_expression(call);
    if (calls.insert(plain).second) parts.push_back(fmt::format("rank {} in ({})", rank, call));
    numbers.insert(plain.substr(0, plain.find(',')));
  }
  if (calls.size() < 2) return;
  Finding& finding =
      findings_.add("ranks-differ", hits_[Sign::watchdog].front().evidence, list_some(parts, 4));
  if (numbers.size() > 1 || !std::ranges::all_of(calls, must_agree))
    finding.certainty = Certainty::guess;
}

void Logs::conclude_exception(const std::map<Position, Depth>& errors) {
  const Hit* hit = first_unknown_exception(
      {hits_[Sign::frame], hits_[Sign::exception], hits_[Sign::ignored_exception]}, errors);
  if (hit == nullptr) return;
  // A progress bar is drawn once more when an exception ends its loop.
  if (errors.empty() && count_steps_after(hit->position) > 4) return;
  findings_.add("exception-raised", hit->evidence, exception_text(*hit)).position = hit->position;
  has_cause_ = true;
}

bool Logs::spans_hosts() {
  std::set<std::string> hosts;
  for (const Hit& hit : hits_[Sign::host]) hosts.insert(hit.captures[0]);
  return hosts.size() > 1 || has(Sign::network_route);
}

bool Logs::ends_soon_after(const Hit& hit) {
  return sizes_[hit.position.file] - hit.position.offset < kSoon;
}

// Returns whether the logs stop while the ranks are still meeting.
bool Logs::conclude_rendezvous() {
  if (!has(Sign::rendezvous)) return false;
  const Hit& last = hits_[Sign::rendezvous].back();
  const auto comes_later = [&](Sign sign) {
    return has(sign) && hits_[sign].back().position > last.position;
  };
  if (comes_later(Sign::start) || comes_later(Sign::empty_bar) || !ends_soon_after(last))
    return false;
  findings_.add("stops-in-cluster", last.evidence);
  return true;
}

void Logs::conclude_silence(size_t gpus, size_t tasks) {
  if (has_stepped() || has_cause_ || (has(Sign::failure) && !has(Sign::interrupt))) return;
  if (conclude_rendezvous()) return;
  if (!has(Sign::start) || gpus + tasks == 0) {
    if (has(Sign::empty_bar) && ends_soon_after(hits_[Sign::empty_bar].back()))
      findings_.add("stops-at-first-step", hits_[Sign::empty_bar].back().evidence);
    return;
  }
  const Evidence& last = hits_[Sign::start].back().evidence;
  if (gpus > 1 && !spans_hosts()) findings_.add("stops-on-several-gpus", last, gpus);
  if (tasks > 1 || spans_hosts()) findings_.add("stops-in-cluster", last);
  if (gpus == 1 && tasks < 2 && !spans_hosts()) findings_.add("stops-on-one-gpu", last);
}

void Logs::conclude() {
  const std::map<Position, Depth> errors =
      signatures_.conclude([this](Position position) { return has_passed(position); }, findings_);
  has_cause_ = !errors.empty();
  conclude_exception(errors);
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
    findings_.add("wrong-interface", hit.evidence, hit.captures[0]).position = hit.position;
    has_cause_ = true;
  }
  conclude_silence(gpus, tasks);
}

}  // namespace abreast::engine::doctor
