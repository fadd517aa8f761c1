#pragma once

#include <map>

#include "apps/doctor/signatures.h"
#include "apps/doctor/signs.h"

namespace abreast::engine::doctor {

// Reads the logs of one job, and draws conclusions from them together.
class Logs {
 public:
  explicit Logs(Findings& findings);

  void begin(const std::string& file);
  // An empty piece ends the file.
  void scan(std::string_view piece);
  // Whether the last file had any line that it knows.
  bool has_recognised() const { return has_recognised_; }
  void conclude();

 private:
  using Hits = std::vector<Hit>;

  std::vector<std::string_view> expressions() const;
  void take(size_t expression, Hit hit);
  bool has(Sign sign) { return !hits_[sign].empty(); }

  bool has_stepped();
  int64_t count_steps_after(Position position);
  bool has_passed(Position position);
  size_t count_gpus_of_processes();
  size_t conclude_hardware();
  void conclude_peers();
  size_t conclude_cluster();
  void conclude_watchdogs();
  void conclude_exception(const std::map<Position, Depth>& errors);
  bool spans_hosts();
  bool ends_soon_after(const Hit& hit);
  bool conclude_rendezvous();
  void conclude_silence(size_t gpus, size_t tasks);

  Findings& findings_;
  Signatures signatures_;
  Scanner scanner_;
  std::map<Sign, Hits> hits_;
  std::map<int64_t, int64_t> sizes_;  // of the files, squeezed
  bool has_recognised_ = false;
  bool has_cause_ = false;
};

}  // namespace abreast::engine::doctor
