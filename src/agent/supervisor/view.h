#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "base/endpoint.h"

namespace abreast::engine {

// Who belongs to a job. The chief tells every task, so that they can choose another if it is lost.
struct View {
  // The tasks whose majority may train. In a tie, the side with the chief may.
  struct Electorate {
    std::vector<int> tasks;
    int chief = 0;
  };

  int64_t number = 0;               // it grows with every change; 0 before the job has begun
  std::map<int, Endpoint> members;  // where each listens
  // Until all members know of a change, a side needs its majority both before and after that. So
  // two tasks with different views can never both think that they have one.
  std::vector<Electorate> electorates;
  int64_t saved_steps = 0;  // that some task is known to hold

  bool is_majority(const std::set<int>& tasks) const;
  void propose(std::map<int, Endpoint> next, int chief);
  // All members know the last proposal.
  void commit();
  // The task has left for good, and so can be no part of another side.
  void remove(int task);
};

}  // namespace abreast::engine
