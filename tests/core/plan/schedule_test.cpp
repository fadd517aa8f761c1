#include "core/plan/schedule.h"

#include <deque>
#include <set>

#include "core/plan/planner.h"
#include "support/errors.h"
#include "support/random_plans.h"

namespace abreast::engine::testing {
namespace {

using Kind = Action::Kind;

TEST(Shares, CoverEveryBatchExactlyAndFairly) {
  EXPECT_TRUE(always([] {
    const Plan plan = random_plan(random_graph(1), 8);
    const int64_t full = plan.micro_batch_size;
    const int64_t size = pick(1, full);
    int64_t next = 5;
    auto replica = plan.stages[0].replicas.begin();
    for (const Range mine : share_positions(plan.stages[0], {5, 5 + size})) {
      RC_ASSERT(mine.begin == std::exchange(next, mine.end));
      RC_ASSERT(std::abs(mine.size() * full - replica++->share * size) < full);
    }
    RC_ASSERT(next == 5 + size);
  }));
}

// A chain whose nodes use these parameters, of 100 bytes each.
Graph chain(const std::vector<std::string>& names) {
  Graph graph;
  graph.outputs = {graph.add_input({1})};
  for (const std::string& name : names) {
    const ParameterId id = graph.add_parameter({.name = name, .shape = {25}});
    graph.outputs =
        graph.add_node({.layers = {name}, .inputs = graph.outputs, .parameters = {id}}, {{1}});
  }
  return graph;
}

TEST(CommPlan, ReducesABucketWhenItsLastGradientIsFinal) {
  Plan plan{1, 1, {{{0, 4}, {{0, 1}, {1, 0}}}}};
  plan.bucket_bytes = 200;
  plan.overlap = true;
  const Graph graph = chain({"tied", "b", "c", "tied"});
  EXPECT_EQ(make_comm_plan(graph, plan).early_buckets,
            (std::multimap<NodeId, int>{{1, 0}, {0, 1}}));
  plan.overlap = false;
  EXPECT_THAT(make_comm_plan(graph, plan).late_buckets, ::testing::ElementsAre(0, 1));
}

TEST(Schedule, AlternatesForwardAndBackward) {
  const Graph graph = chain({"a", "b", "c"});
  Plan plan{4, 1, {{{0, 1}, {{0, 1}}}, {{1, 2}, {{1, 1}}}, {{2, 3}, {{2, 1}}}}};
  const auto timetable = [&](int device) {
    std::string text;
    for (const Action& action :
         make_schedule(graph, plan, make_comm_plan(graph, plan), device, 4, true)) {
      if (action.kind <= Kind::weight_gradients)
        text += fmt::format("{}{} ", "FBW"[static_cast<int>(action.kind)], action.micro_batch);
    }
    return text;
  };
  EXPECT_EQ(timetable(0), "F0 F1 F2 B0 F3 B1 B2 B3 ");
  EXPECT_EQ(timetable(1), "F0 F1 B0 F2 B1 F3 B2 B3 ");
  EXPECT_EQ(timetable(2), "F0 B0 F1 B1 F2 B2 F3 B3 ");
  plan.eager = true;
  EXPECT_EQ(timetable(1), "F0 F1 F2 B0 F3 B1 B2 B3 ");
  plan.eager = false;
  plan.defers_weight_gradients = true;
  EXPECT_EQ(timetable(0), "F0 F1 F2 B0 W0 F3 B1 W1 B2 W2 B3 W3 ");
  EXPECT_EQ(timetable(1), "F0 F1 B0 F2 B1 W0 F3 B2 W1 B3 W2 W3 ");
  EXPECT_EQ(timetable(2), "F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3 ");
}

// Plays all the devices' schedules with no buffering at all: a send holds its device up until the
// peer is at the matching receive, and every task is a collective of its stage's replicas.
class StrictPlayer {
 public:
  StrictPlayer(const Graph& graph, const Plan& plan, int devices, int64_t size, bool training)
      : plan_(plan) {
    const CommPlan comm_plan = make_comm_plan(graph, plan);
    for (int device = 0; device < devices; ++device) {
      const std::vector<Action> actions =
          make_schedule(graph, plan, comm_plan, device, size, training);
      left_.emplace_back(actions.begin(), actions.end());
    }
  }

  bool finishes() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int device = 0; device < std::ssize(left_); ++device) moved |= advance(device);
    }
    return std::ranges::all_of(left_, &std::deque<Action>::empty);
  }

 private:
  bool is_at(int device, const Action& action) const {
    if (left_[device].empty()) return false;
    const Action& head = left_[device].front();
    return std::tie(head.kind, head.stage, head.micro_batch) ==
           std::tie(action.kind, action.stage, action.micro_batch);
  }

  bool advance(int device) {
    if (left_[device].empty()) return false;
    Action& action = left_[device].front();
    if (action.kind <= Kind::weight_gradients) {
      const Group replicas = plan_.stages[action.stage].devices();
      if (!std::ranges::all_of(replicas, [&](int other) { return is_at(other, action); }))
        return false;
      for (const int other : replicas) left_[other].pop_front();
      return true;
    }
    for (auto send = action.sends.begin(); send != action.sends.end(); ++send) {
      if (!is_at(send->peer, action)) continue;
      std::vector<Piece>& receives = left_[send->peer].front().receives;
      const auto receive =
          std::ranges::find(receives, device, &Piece::peer);  // they match in order
      RC_ASSERT((receive != receives.end() && receive->value == send->value &&
                 receive->stage == send->stage && receive->positions == send->positions));
      receives.erase(receive);
      action.sends.erase(send);
      return true;
    }
    if (!action.sends.empty() || !action.receives.empty()) return false;
    left_[device].pop_front();
    return true;
  }

  const Plan& plan_;
  std::vector<std::deque<Action>> left_;
};

TEST(Schedule, EverySendHasItsReceiveAndNothingDeadlocks) {
  const auto property = [] {
    const Graph graph = random_graph(pick(1, 10));
    Plan plan = random_plan(graph, 5);
    plan.defers_weight_gradients = pick(0, 1) == 0;
    RC_ASSERT(StrictPlayer(graph, plan, 5, pick(1, plan.batch_size), pick(0, 3) > 0).finishes());
  };
  EXPECT_TRUE(always(property, 1000));
}

// Weights, gradients and two slots.
double state_bytes(const Graph& graph, const Plan& plan, int device) {
  double state = 0;
  for (const Bucket& bucket : make_comm_plan(graph, plan).buckets) {
    if (!std::ranges::binary_search(bucket.devices, device)) continue;
    const double shards = plan.shard_optimizer ? static_cast<double>(bucket.devices.size()) : 1;
    for (const ParameterId id : bucket.parameters)
      state += static_cast<double>(graph.parameters[id].bytes()) * (2 + 2 / shards);
  }
  return state;
}

// The most that a device holds as it follows its schedule, counted action by action. It also checks
// that each task has all its inputs by then.
double replayed_peak(const CostModel& model, const Plan& plan, int device) {
  const Graph& graph = model.graph();
  const CommPlan comm_plan = make_comm_plan(graph, plan);
  const double state = state_bytes(graph, plan, device);
  std::map<std::pair<int, int64_t>, double> held;
  std::map<std::tuple<int, int64_t, ValueId>, int64_t> rows;
  double peak = 0;
  for (const Action& action :
       make_schedule(graph, plan, comm_plan, device, plan.batch_size, true)) {
    const Stage& stage = plan.stages[action.stage];
    const CostTable::Cost cost = model.cost(device, stage.nodes, action.positions.size());
    for (const Piece& piece : action.receives) {
      held[{piece.stage, action.micro_batch}] +=
          static_cast<double>(graph.sample_bytes(piece.value) * piece.positions.size());
      if (action.kind == Kind::pass_values)
        rows[{piece.stage, action.micro_batch, piece.value}] += piece.positions.size();
    }
    for (const Edge& edge : comm_plan.edges) {
      if (action.kind != Kind::forward || edge.to != action.stage) continue;
      RC_ASSERT((rows[{edge.to, action.micro_batch, edge.value}] == action.positions.size()));
    }
    if (action.kind == (stage.recompute ? Kind::backward : Kind::forward))
      held[{action.stage, action.micro_batch}] += cost.kept_bytes;
    double now = state + (action.kind <= Kind::backward ? cost.scratch_bytes : 0);
    for (const auto& [task, bytes] : held) now += bytes;
    peak = std::max(peak, now);
    if (action.kind == Kind::backward && plan.defers_weight_gradients) {
      held[{action.stage, action.micro_batch}] =
          model.deferred_bytes(stage.nodes) * static_cast<double>(action.positions.size());
    } else if (action.kind == Kind::backward || action.kind == Kind::weight_gradients) {
      held.erase({action.stage, action.micro_batch});
    }
  }
  return peak;
}

TEST(Schedule, OfAnyPlanThatThePlannerOffersStaysWithinItsMemory) {
  int planned = 0;
  int deferring = 0;
  const auto property = [&] {
    Graph graph = random_graph(pick(2, 10));
    for (Node& node : graph.nodes) node.can_defer = pick(0, 1) == 0;
    const auto devices = static_cast<int>(pick(1, 7));
    const Profile profile = random_profile(graph, devices);
    const PlanRequest request{.batch_size = pick(1, 48), .optimizer_slots = 2};
    const CostModel model(graph, profile, request);
    for (const auto& [family, candidate] : find_plan(model, 0.01).best) {
      const auto& [plan, prediction] = candidate;
      if (!prediction.fits()) continue;
      ++planned;
      deferring += plan.defers_weight_gradients ? 1 : 0;
      check_plan(plan, graph, devices);
      RC_ASSERT(StrictPlayer(graph, plan, devices, plan.batch_size, true).finishes());
      for (const int device : plan.devices()) {
        RC_ASSERT(replayed_peak(model, plan, device) <= prediction.memory_bytes[device] + 1);
        RC_ASSERT(prediction.memory_bytes[device] <= model.budget(device));
      }
    }
  };
  EXPECT_TRUE(always(property));
  EXPECT_GT(planned, 200);
  EXPECT_GT(deferring, 0);
}

}  // namespace
}  // namespace abreast::engine::testing
