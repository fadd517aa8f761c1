#include "apps/doctor/diagnosis.h"

#include "agent/run/task.h"
#include "agent/supervisor/attempt.h"
#include "agent/supervisor/fault.h"
#include "agent/supervisor/quorum.h"
#include "apps/doctor/this_host.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

using doctor::Diagnosis;
using doctor::LinkTime;

// Tries every route in turn, each with fresh workers, so that one which hangs costs a deadline.
class LinkSweep final : private AttemptDelegate {
 public:
  LinkSweep(const PreparedJob& prepared, WorkerGroup& group, Console& console, Diagnosis& diagnosis)
      : prepared_(prepared),
        group_(group),
        console_(console),
        diagnosis_(diagnosis),
        job_(prepared.job()) {}

  void run() {
    const std::map<int, NodeResources> nodes = group_.nodes();
    job_.attempt.topology = make_topology(nodes, group_.context().cluster.tasks_share_hosts);
    const RouteList fallbacks = choose_routes(
        route_request(job_.attempt.topology, nodes, prepared_.job().devices.transport));
    if (!fallbacks.warning.empty())
      diagnosis_.findings.add("unknown", {.text = fallbacks.warning},
                              "whether the best route works", fallbacks.override);
    for (const Route& route : fallbacks.routes) {
      while (!job_.attempt.topology.ranks.empty() && !try_route(route)) continue;
      if (job_.attempt.topology.ranks.size() < 2) break;
    }
    if (job_.attempt.topology.ranks.size() == 1)
      diagnosis_.findings.add(
          "shows", {},
          job_.attempt.topology.names().front() + " works, and alone it has no links to test");
  }

 private:
  // Returns false if it has to be tried again, without a device that cannot be used.
  bool try_route(const Route& route) {
    route_ = route.name;
    job_.attempt.transport = route.transport;
    if (job_.attempt.topology.ranks.size() > 1)
      console_.say(
          fmt::format("testing {} on {}", route.name, list_some(job_.attempt.topology.names())));
    const size_t first = diagnosis_.links.size();
    bool is_done = true;
    try {
      run_attempt(group_, job_, route.environment, *this);
      if (job_.attempt.topology.ranks.size() > 1)
        diagnosis_.findings.add(
            "shows", {},
            fmt::format("LibTorch computes on each device, and {} carried every value intact",
                        route.name));
    } catch (const Fault& fault) {
      is_done = report(fault, route);
    }
    group_.halt();
    group_.event_loop().throw_if_interrupted();
    const std::span own = std::span(diagnosis_.links).subspan(first);
    std::ranges::stable_sort(
        own, {}, [](const LinkTime& link) { return std::tie(link.is_all_reduce, link.devices); });
    find_slow_pairs(own);
    return is_done;
  }

  bool report(const Fault& fault, const Route& route) {
    const Cause& cause = fault.cause();
    const auto is_unusable = [&](const RankInfo& info) {
      const bool is_full = cause.kind == Cause::Kind::no_memory && info.device.is_gpu() &&
                           &info == &job_.attempt.topology.ranks[cause.workers.front()];
      return is_full || cause.symptom.starts_with(info.device.name() + " (");
    };
    if (const auto info = std::ranges::find_if(job_.attempt.topology.ranks, is_unusable);
        info != job_.attempt.topology.ranks.end()) {
      job_.attempt.topology.ranks.erase(info);
      diagnosis_.findings.add("gpu-unusable", {}, fault.what(), fault.hint());
      return false;
    }
    diagnosis_.findings.add("link-broken", {}, route.name, fault.what(), route.fix);
    diagnosis_.findings.add(
        "unknown", {}, fmt::format("with {}, the links that come after the broken one", route.name),
        "test them with other --devices");
    return true;
  }

  void find_slow_pairs(std::span<const LinkTime> links) {
    std::map<std::vector<std::string>, double> best;
    for (const LinkTime& link : links) {
      if (!link.is_all_reduce)
        best[link.devices] = std::max(best[link.devices], link.algorithm_bandwidth());
    }
    std::vector<double> rates;
    rates.reserve(best.size());
    for (const auto& [pair, rate] : best) rates.push_back(rate);
    std::ranges::sort(rates);
    for (const auto& [pair, rate] : best) {
      const double usual = rates[rates.size() / 2];
      if (4 * rate < usual)
        diagnosis_.findings.add("link-slow", {}, route_, pair[0], pair[1],
                                format_bytes(std::llround(rate)),
                                format_bytes(std::llround(usual)));
    }
  }

  void before_link_test() override {}

  void take(int worker, WorkerMessage message) override {
    const auto* timed = std::get_if<LinkTimed>(&message);
    if (timed == nullptr) return;
    const std::vector<std::string> names = job_.attempt.topology.names();
    const bool is_all_reduce = timed->peer < 0;
    diagnosis_.links.push_back(
        {route_, is_all_reduce ? names : std::vector{names[worker], names[timed->peer]},
         is_all_reduce, timed->bytes, timed->seconds});
  }

  Status update() override { return {.gives_up = group_.event_loop().stop_request().has_value()}; }

  const PreparedJob& prepared_;
  WorkerGroup& group_;
  Console& console_;
  Diagnosis& diagnosis_;
  Job job_;
  std::string route_;
};

void test_links(Options options, const Environment& environment, Diagnosis& diagnosis) try {
  options.user.has_model = options.user.has_data = true;  // it needs neither
  run_task(Task::test_links, options, environment, [&](Chief& chief) {
    LinkSweep(chief.prepared, chief.group, environment.console, diagnosis).run();
  });
} catch (const Error& error) {
  if (error.failure() == Failure::input && !options.job.devices.named.empty()) throw;
  diagnosis.findings.add("link-broken", {}, "starting the link test", error.what(),
                         error.hint().empty() ? "mend the findings above" : error.hint());
}

}  // namespace

Diagnosis diagnose(const std::vector<std::string>& files, const Options& options,
                   const Environment& environment) {
  Diagnosis diagnosis;
  if (!files.empty()) {
    if (!options.job.given.empty())
      throw bad_input("--{} is for examining this host, and not files", options.job.given.front());
    diagnosis.originals = doctor::examine_files(files, diagnosis.findings);
    return diagnosis;
  }
  Host host = Host::current();
  host.root = options.root;
  if (std::error_code absent; !is_directory(host.root, absent))
    throw bad_input("--root: {} is no folder", options.root);
  doctor::examine_host(host, options.cluster, environment.variables,
                       options.job.recovery.deadlines.timeout.value_or(Seconds(30)),
                       diagnosis.findings);
  const auto is_fatal = [](const doctor::Finding& finding) {
    return finding.rule->code == "driver-stuck" || finding.rule->code == "launcher-invalid";
  };
  if (!options.tests_links && (options.job.devices.transport || !options.job.devices.named.empty()))
    throw bad_input("--no-links leaves nothing for --devices or --transport to decide");
  if (options.tests_links && std::ranges::none_of(diagnosis.findings.sorted(), is_fatal)) {
    test_links(options, environment, diagnosis);
  } else {
    diagnosis.findings.add("unknown", {},
                           "whether LibTorch can use each device, and whether their links work",
                           "run the link test");
  }
  return diagnosis;
}

}  // namespace abreast::engine
