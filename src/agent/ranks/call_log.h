#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace abreast::engine {

// The collectives of a torch.distributed job's ranks on this host, and what follows from them.
// PyTorch numbers each group's collectives, and a call covers those that it began.
class CallLog {
 public:
  struct Call {
    int64_t first = 0;
    std::optional<int64_t> end;  // once it has returned
    std::string operation;       // empty if it may stand in for any other
    std::string line;            // "train.py:31"
  };

  // A rank that has held the others up.
  struct Delay {
    double seconds = 0;  // that they have waited for it, on average
    std::map<std::string, double> by_line;
  };

  explicit CallLog(std::vector<int> ranks);

  // The default group has the empty name.
  void begin(int rank, const std::string& group, Call call);
  // `arrival` is the time at which the rank began to wait for the others.
  void end(int rank, const std::string& group, int64_t number, double arrival);
  // The default group's count, which shows that a backward pass has begun its collectives.
  void note_count(int rank, int64_t count);

  // Each of these three is a sentence that names a culprit, if there is one.
  // `has_failed` says that the job has ended, so that an unfinished call can wait no longer.
  std::optional<std::string> mismatch(bool has_failed) const;
  std::optional<std::string> left_early(int rank) const;
  // Who waits for whom. `lines` has where each rank is.
  std::optional<std::string> holdup(const std::map<int, std::string>& lines) const;

  bool is_in_call(int rank) const;
  // The calls that have begun or ended so far.
  int64_t size() const { return size_; }
  const std::map<int, Delay>& delays() const { return delays_; }

 private:
  using Calls = std::deque<Call>;
  using Group = std::map<int, Calls>;  // by rank

  int64_t count_of(int rank, const std::string& group) const;
  const Call* call_at(int rank, const std::string& group, int64_t number, bool has_failed) const;
  std::optional<std::string> mismatch_in(const std::string& name, bool has_failed) const;
  // Another rank's call that this one has yet to reach.
  std::optional<std::pair<int, Call>> awaited_by(int rank, bool has_failed) const;
  void add_arrival(int rank, const Call& call, double time);

  std::vector<int> ranks_;
  std::map<std::string, Group> groups_;
  int64_t size_ = 0;
  std::map<int, int64_t> counts_;
  std::map<int64_t, std::map<int, double>> arrivals_;  // by the default group's number
  std::map<int, Delay> delays_;
};

}  // namespace abreast::engine
