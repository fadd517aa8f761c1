#pragma once

#include <map>

#include "apps/doctor/scanner.h"

namespace abreast::engine::doctor {

// Reads the logs of one job, and draws conclusions from them together.
class Logs {
 public:
  explicit Logs(Findings& findings);

  void begin(const std::string& file);
  void scan(std::string_view piece) { scanner_.scan(piece); }
  // Whether the last file had any line that it knows.
  bool has_recognised() const { return has_recognised_; }
  void conclude();

 private:
  enum class Sign {
    card,
    visible,
    bus,
    rank,
    interrupt,
    peers,
    job,
    ranks,
    strategy,
    collective_strategy,
    interface,
    no_connection,
    watchdog,
    start,
    progress,
    failure,
    framework
  };
  using Hits = std::vector<Hit>;

  static const std::vector<std::pair<Sign, std::string_view>>& signs();
  static std::vector<std::string_view> expressions();
  void take(size_t expression, Hit hit);
  bool has(Sign sign) { return !hits_[sign].empty(); }

  bool has_stepped();
  size_t count_gpus_of_processes();
  size_t conclude_hardware();
  void conclude_peers();
  size_t conclude_cluster();
  void conclude_watchdogs();
  void conclude_silence(size_t gpus, size_t tasks);

  Findings& findings_;
  Scanner scanner_;
  std::map<Sign, Hits> hits_;
  bool has_recognised_ = false;
  bool has_cause_ = false;
};

// "0,1 and 2,3", from which GPUs have a link; empty if they are all one island.
std::string islands(const std::vector<std::vector<bool>>& linked);

// "2 x Tesla T4, 1 x Tesla V100"
std::string count_alike(const std::vector<std::string>& names);

}  // namespace abreast::engine::doctor
