#pragma once

#include <map>
#include <set>
#include <string>

#include "agent/run/run_recorder.h"

namespace abreast::engine {

// Turns the job that the user asked for into that of the next attempt, as devices and hosts come
// and go.
class AttemptBuilder {
 public:
  AttemptBuilder(Job job, RunRecorder& recorder) : job_(std::move(job)), recorder_(recorder) {}

  // Throws if too little is left.
  Job next(Topology topology);

  // The plan is kept for as long as the devices stay the same.
  void commit(const CommittedPlan& committed) { committed_ = committed; }
  const std::optional<CommittedPlan>& committed() const { return committed_; }
  void measure_again() { committed_.reset(); }
  // The next plan must stay well below what the last one expected of this device.
  void tighten(const RankInfo& info, int64_t planned_bytes);
  void drop(const RankInfo& info) { dropped_.insert(info.key); }
  // Keeps the micro-batch size with which the running statistics have been computed so far.
  void pin_micro_batch(int64_t size);

 private:
  void check_first(const Topology& topology);
  void adapt(const Topology& topology);

  Job job_;
  RunRecorder& recorder_;
  std::vector<std::string> keys_;  // of the last attempt's ranks
  std::optional<CommittedPlan> committed_;
  std::map<std::string, double> shares_;
  std::map<std::string, int64_t> memory_caps_;
  std::set<std::string> dropped_;
};

}  // namespace abreast::engine
