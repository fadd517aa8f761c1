#include "core/plan/schedule.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

namespace abreast::engine {
namespace {

using Kind = Action::Kind;

struct Task {
  int stage = 0;
  int64_t micro_batch = 0;
  Kind kind = Kind::forward;
  int64_t start = 0;
  int64_t finish = 0;
};

// Simulates a step with made-up durations. Only the resulting order matters.
class Timetable {
 public:
  Timetable(const Plan& plan, int64_t micro_batches, bool training)
      : plan_(plan),
        windows_(plan.windows()),
        delays_(plan.delays()),
        micro_batches_(micro_batches),
        training_(training),
        defers_(training && plan.defers_weight_gradients),
        forward_ends_(plan.stages.size()),
        backward_ends_(plan.stages.size()),
        weights_done_(plan.stages.size()) {}

  std::vector<Task> tasks() && {
    std::vector<Task> tasks;
    while (const std::optional<Task> task = earliest()) {
      if (task->kind == Kind::weight_gradients) {
        ++weights_done_[task->stage];
      } else {
        (task->kind == Kind::backward ? backward_ends_ : forward_ends_)[task->stage].push_back(
            task->finish);
      }
      for (const Replica& replica : plan_.stages[task->stage].replicas) {
        free_at_[replica.device] = task->finish;
      }
      tasks.push_back(*task);
    }
    std::ranges::stable_sort(tasks, {}, &Task::finish);
    return tasks;
  }

 private:
  static constexpr int64_t kForward = 4;
  static constexpr int64_t kBackward = 4;
  static constexpr int64_t kWeights = 4;
  static constexpr int64_t kTransfer = 1;

  int last() const { return static_cast<int>(plan_.stages.size()) - 1; }

  // Among equals the latest stage goes first, which frees memory soonest.
  std::optional<Task> earliest() {
    std::optional<Task> best;
    for (int stage = last(); stage >= 0; --stage) {
      const std::optional<Task> task = next_of(stage);
      if (task && (!best || task->start < best->start)) best = task;
    }
    return best;
  }

  // The last stage goes backward at once, so there the two passes are one task, counted as forward.
  std::optional<Task> next_of(int stage) {
    const auto forwards = std::ssize(forward_ends_[stage]);
    const bool alternates = training_ && stage != last();
    const auto backwards = alternates ? std::ssize(backward_ends_[stage]) : forwards;
    const int64_t kept_back = backwards == micro_batches_ ? 0 : delays_[stage];
    if (defers_ && backwards - weights_done_[stage] > kept_back)
      return timed({stage, weights_done_[stage], Kind::weight_gradients});
    if (backwards == micro_batches_) return std::nullopt;
    const bool is_backward = forwards == micro_batches_ || forwards - backwards == windows_[stage];
    Task task = is_backward ? Task{stage, backwards, Kind::backward} : Task{stage, forwards};

    const auto after = [&](const std::vector<int64_t>& ends, int64_t micro_batch) {
      if (micro_batch >= std::ssize(ends)) return false;
      if (micro_batch >= 0) task.start = std::max(task.start, ends[micro_batch] + kTransfer);
      return true;
    };
    bool ready = true;
    if (is_backward) {
      ready = after((stage + 1 == last() ? forward_ends_ : backward_ends_)[stage + 1], backwards);
    } else if (stage > 0) {
      ready = after(forward_ends_[stage - 1], forwards);
    }
    // With no backward pass to hold it back, a stage would flood the next with its results.
    if (!training_) ready = ready && after(forward_ends_[last()], forwards - windows_[stage]);
    return ready ? std::optional(timed(task)) : std::nullopt;
  }

  Task timed(Task task) {
    for (const Replica& replica : plan_.stages[task.stage].replicas) {
      task.start = std::max(task.start, free_at_[replica.device]);
    }
    const int64_t backward = kBackward + (defers_ ? 0 : kWeights);
    const int64_t forward = kForward + (training_ && task.stage == last() ? backward : 0);
    const std::array durations{forward, backward, kWeights};  // in the order of the kinds
    task.finish = task.start + durations[static_cast<size_t>(task.kind)];
    return task;
  }

  const Plan& plan_;
  std::vector<int64_t> windows_;
  std::vector<int64_t> delays_;
  int64_t micro_batches_;
  bool training_;
  bool defers_;
  std::vector<std::vector<int64_t>> forward_ends_;  // by stage, then by micro-batch
  std::vector<std::vector<int64_t>> backward_ends_;
  std::vector<int64_t> weights_done_;
  std::map<int, int64_t> free_at_;
};

std::optional<Range> own_positions(const Stage& stage, int device, Range micro_batch) {
  const auto mine = std::ranges::find(stage.replicas, device, &Replica::device);
  if (mine == stage.replicas.end()) return std::nullopt;
  return share_positions(stage, micro_batch)[mine - stage.replicas.begin()];
}

// Adds a piece for each replica of `theirs` that has some of the samples that `device` has in
// `ours`.
void add_pieces(const Stage& ours, const Stage& theirs, int device, Range micro_batch, Piece piece,
                std::vector<Piece>& pieces) {
  const std::optional<Range> mine = own_positions(ours, device, micro_batch);
  if (!mine) return;
  const std::vector<Range> positions = share_positions(theirs, micro_batch);
  for (size_t i = 0; i < positions.size(); ++i) {
    piece.peer = theirs.replicas[i].device;
    piece.positions = intersection(*mine, positions[i]);
    if (!piece.positions.empty()) pieces.push_back(piece);
  }
}

void add_edges(const Plan& plan, const std::vector<Edge>& edges, int device, Range micro_batch,
               Action& pass) {
  for (const auto& [value, from, to] : edges) {
    if (from != pass.stage) continue;
    const Piece piece{.stage = to, .value = value};
    add_pieces(plan.stages[from], plan.stages[to], device, micro_batch, piece, pass.sends);
    add_pieces(plan.stages[to], plan.stages[from], device, micro_batch, piece, pass.receives);
  }
}

}  // namespace

std::vector<Action> make_schedule(const Graph& graph, const Plan& plan, const CommPlan& comm_plan,
                                  int device, int64_t batch_size, bool training) {
  const std::vector<bool> needs_gradient = graph.values_needing_gradients();
  std::vector<Edge> returning;
  for (const auto& [value, from, to] : comm_plan.edges) {
    if (needs_gradient[value]) returning.push_back({.value = value, .from = to, .to = from});
  }
  const int64_t micro_batches = divide_up(batch_size, plan.micro_batch_size);
  std::vector<Action> actions;
  for (const Task& task : Timetable(plan, micro_batches, training).tasks()) {
    const Range whole = plan.micro_batch(task.micro_batch, batch_size);
    const Stage& stage = plan.stages[task.stage];
    const bool backward =
        task.kind == Kind::backward || (training && &stage == &plan.stages.back());
    const std::optional<Range> mine = own_positions(stage, device, whole);
    const auto action = [&](Kind kind) {
      return Action{kind, task.stage, task.micro_batch, mine.value_or(Range{})};
    };
    if (mine) actions.push_back(action(task.kind));
    if (task.kind == Kind::weight_gradients) continue;
    if (mine && backward && task.kind == Kind::forward) actions.push_back(action(Kind::backward));

    Action pass = action(backward ? Kind::pass_gradients : Kind::pass_values);
    add_edges(plan, backward ? returning : comm_plan.edges, device, whole, pass);
    if (!pass.sends.empty() || !pass.receives.empty()) actions.push_back(std::move(pass));
  }
  return actions;
}

}  // namespace abreast::engine
