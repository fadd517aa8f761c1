#pragma once

#include <cstdint>
#include <vector>

#include "core/plan/comm_plan.h"
#include "core/plan/plan.h"

namespace abreast::engine {

// Some samples of a value, or of its gradient, on their way between two stages.
struct Piece {
  int peer = 0;   // the other device, which may be this one
  int stage = 0;  // that it goes to
  ValueId value = 0;
  Range positions;
};

struct Action {
  enum class Kind { forward, backward, weight_gradients, pass_values, pass_gradients };

  Kind kind = Kind::forward;
  int stage = 0;  // that computes, or whose results are passed on
  int64_t micro_batch = 0;
  Range positions;  // this device's samples in that stage; may be empty
  std::vector<Piece> sends;
  std::vector<Piece> receives;
};

// What one device does in a step, in order. Stages alternate forward and backward once their window
// is full (Narayanan et al. 2019, "PipeDream"):
//
//   stage 0   F0 F1 F2          B0   F3 B1      B2      B3
//   stage 1      F0 F1    B0   F2 B1      F3 B2      B3
//   stage 2         F0 B0   F1 B1   F2 B2      F3 B3
//
// A plan may defer the weights' gradients, which no other stage waits for. Each stage then keeps
// them back by as many micro-batches as there are stages before it, and they fill two thirds of the
// gaps (Qi et al. 2024, "Zero Bubble Pipeline Parallelism", ZB-H1):
//
//   stage 0   F0 F1    B0 W0 F2 B1 W1 F3 B2 W2 B3 W3
//   stage 1      F0 B0 F1 B1 W0 F2 B2 W1 F3 B3 W2 W3
//
// Every device plays through the same timetable, which puts all tasks in one order, each followed
// by the passing of its results. A device's schedule is its own part of that order. So the
// earliest unfinished action can always finish, and nothing deadlocks even if a send must wait for
// its receive. Passing only begins a transfer; the task that needs the data waits for it.
//
// O(stages^2 micro-batches + edges micro-batches replicas).
std::vector<Action> make_schedule(const Graph& graph, const Plan& plan, const CommPlan& comm_plan,
                                  int device, int64_t batch_size, bool training);

}  // namespace abreast::engine
