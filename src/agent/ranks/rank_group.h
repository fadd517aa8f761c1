#pragma once

#include <list>

#include "agent/ranks/rank_layout.h"
#include "agent/ranks/rank_process.h"
#include "base/clock.h"

namespace abreast::engine {

// One attempt of a torch.distributed job on this host: its processes, and the watch over them.
class RankGroup {
 public:
  struct Fault {
    std::string message;
    bool would_repeat = false;
  };

  RankGroup(const RankLayout& layout, std::optional<Seconds> timeout, Console& console);

  void start(const RankProcess::Spec& spec) { ranks_.emplace_back(spec); }
  std::list<RankProcess>& ranks() { return ranks_; }

  // Reads what the ranks have said, and returns why the job cannot go on, if so.
  std::optional<Fault> check();
  bool has_ended();
  // That of the first rank to call init_process_group().
  std::optional<std::string> backend() const;
  void signal(int number);
  // Asks all to end, and kills those that have not done so in time.
  void end(Seconds grace);

  // Which rank the others have waited for.
  std::string summary() const;

 private:
  bool read();
  std::optional<Fault> find_failure();
  std::optional<Fault> explain_stall(Seconds length);
  std::string stacks();

  const RankLayout& layout_;
  std::optional<Seconds> timeout_;
  Console& console_;
  WakeClock clock_;
  std::list<RankProcess> ranks_;
  CallLog log_;
  std::optional<Seconds> first_call_;
  Seconds last_progress_{0};
  Seconds last_movement_{0};  // of any rank's Python
  Seconds next_warning_{0};
  int64_t calls_ = 0;
};

}  // namespace abreast::engine
