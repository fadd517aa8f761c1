#include "apps/cli/run.h"

#include <poll.h>

#include <atomic>
#include <csignal>
#include <nlohmann/json.hpp>

#include "agent/ranks/rank_group.h"
#include "base/atomic_file.h"
#include "base/temporary_folder.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr const char* kSiteCustomize =
#include "agent/ranks/sitecustomize.inc"
    ;

std::atomic<int> caught = 0;
std::atomic<bool> must_pass_on = false;

// The program may have had this signal already, as one of the group, and a second Ctrl-C would make
// it exit without saving. SIGTERM is harmless twice.
void note_signal(int number, siginfo_t* info, void* /*context*/) {
  caught = number;
  if (info->si_code != SI_KERNEL) must_pass_on = true;
}

class ProgramRun {
 public:
  ProgramRun(const Invocation& invocation, const Environment& environment)
      : invocation_(invocation),
        options_(invocation.options),
        environment_(environment),
        is_torchrun_(has_torchrun_options(options_)),
        max_restarts_(options_.job.was_given("max-restarts") ? options_.job.recovery.max_restarts
                                                             : 0) {
    write_file(folder_.path() / "sitecustomize.py", kSiteCustomize);
    try {
      layout_ = lay_out_ranks(options_, environment);
    } catch (const Error&) {
      if (is_torchrun_) throw;
      unmet_ = std::current_exception();  // A job of Abreast's may choose other devices.
    }
  }

  int run() {
    for (int restarts = 0;; ++restarts) {
      RankGroup group(layout_, options_.job.recovery.deadlines.timeout, environment_.console);
      const std::optional<RankGroup::Fault> fault = attempt(group, restarts);
      if (!route_ && !is_torchrun_) return status_of_own_job(*group.ranks().front().status());
      if (fault && caught == 0) group.end(Seconds(10));
      if (const std::string summary = group.summary(); !summary.empty())
        environment_.console.say(summary);
      if (!fault) return 0;
      if (caught != 0) return 128 + caught;
      if (noted_status().value_or(0) != 0) return *noted_status();
      if (fault->would_repeat || restarts == max_restarts_)
        throw Error(Failure::user, "{}", fault->message);
      environment_.console.say(
          fmt::format("warning: {}\nnote: all ranks start again, restart {} of {}", fault->message,
                      restarts + 1, max_restarts_));
    }
  }

 private:
  std::optional<RankGroup::Fault> attempt(RankGroup& group, int restarts) {
    start_ranks(group, is_torchrun_ || route_ ? layout_.local_size : 1, restarts);
    std::set<int> pinned;
    while (true) {
      const bool has_ended = group.has_ended();
      const bool is_stopping = caught != 0 && !has_ended;
      if (auto fault = group.check(); has_ended || (fault && !is_stopping)) return fault;
      if (must_pass_on.exchange(false)) group.signal(SIGTERM);
      if (!route_ && group.backend()) open_route(group, restarts);
      for (int index = 0; RankProcess& rank : group.ranks()) {
        if (layout_.pins_cores && rank.backend() && pinned.insert(index).second)
          rank.pin(layout_.devices[index].cores);
        ++index;
      }
      poll(nullptr, 0, /*milliseconds=*/50);
    }
  }

  // Up to `count` in all.
  void start_ranks(RankGroup& group, int count, int restarts) const {
    for (auto index = static_cast<int>(group.ranks().size()); index < count; ++index) {
      Variables variables = layout_.variables(index, restarts, max_restarts_);
      if (is_within_torchrun()) variables.clear();
      variables[kOuterVariable] = outer_text(invocation_.written, receipt_.get());
      const bool is_tentative = !is_torchrun_ && !route_ && index == 0;
      if (threads() > 0 && !is_tentative) variables["OMP_NUM_THREADS"] = std::to_string(threads());
      group.start(
          {layout_.rank(index), invocation_.program, variables, is_tentative, folder_.path()});
    }
  }

  bool is_within_torchrun() const {
    return !is_torchrun_ && environment_.variables.contains("LOCAL_RANK");
  }

  // As torchrun does, it leaves a number that the user has set. 0 stands for that.
  int threads() const {
    if (environment_.variables.contains("OMP_NUM_THREADS")) return 0;
    if (layout_.pins_cores) return static_cast<int>(layout_.devices.front().cores.size());
    return layout_.local_size > 1 ? 1 : 0;
  }

  // The ranks wait for this file.
  void open_route(RankGroup& group, int restarts) {
    if (unmet_) std::rethrow_exception(unmet_);
    if (is_within_torchrun())
      throw bad_input("abreast run takes the place of torchrun, and cannot run within it");
    refuse_other_options(options_);
    start_ranks(group, layout_.local_size, restarts);
    route_ = find_route(layout_, *group.backend(), options_, environment_);
    Json variables = Json::object();
    for (const std::string& setting : route_->environment)
      variables[split(setting, '=').front()] = split(setting, '=').back();
    write_file(folder_.path() / "route.json",
               to_line({{"transport", transport_name(route_->transport)},
                        {"variables", variables},
                        {"threads", threads()}}));
  }

  std::optional<int> noted_status() const {
    return parse_number<int>(read_text(descriptor_path(receipt_.get())).value_or(""));
  }

  int status_of_own_job(int wait_status) const {
    const std::optional<int> noted = noted_status();
    if (wait_status == 0 && !noted) {
      throw bad_input("{} ended without starting a job, so the options had no effect",
                      invocation_.program.front())
          .with_hint(
              "it must call abreast.fit, abreast.start, abreast.Loop or init_process_group, or "
              "make an abreast::Trainer");
    }
    if (wait_status == 0) return 0;
    if (caught != 0) return 128 + caught;
    return noted.value_or(0) != 0 ? *noted : static_cast<int>(Failure::user);
  }

  const Invocation& invocation_;
  const Options& options_;
  const Environment& environment_;
  bool is_torchrun_;
  int max_restarts_;
  TemporaryFolder folder_;
  Descriptor receipt_ = anonymous_file("abreast-receipt");
  RankLayout layout_{.master = {"127.0.0.1", 29500}};
  std::exception_ptr unmet_;    // why there is no true layout
  std::optional<Route> route_;  // once a rank has called init_process_group()
};

}  // namespace

int run_program(const Invocation& invocation, const Environment& environment) {
  ProgramRun run(invocation, environment);
  struct sigaction action = {};
  action.sa_sigaction = note_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
  return run.run();
}

}  // namespace abreast::engine
