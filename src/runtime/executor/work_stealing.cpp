#include "runtime/executor/work_stealing.h"

#include <ATen/ops/cat.h>

#include "runtime/comm/communicator.h"

namespace abreast::engine {
namespace {

// The tensors begin at the row `first`.
ValueMap some_rows(ValueMap values, int64_t first, Range rows) {
  for (auto& [value, tensor] : values) tensor = tensor.narrow(0, rows.begin - first, rows.size());
  return values;
}

}  // namespace

WorkStealing::WorkStealing(const Plan& plan, const StageContext& stage, Claims& claims)
    : plan_(plan), claims_(claims), own_(stage.replicas->rank()), head_(stage), tail_(stage) {
  head_.nodes.end = tail_.nodes.begin = plan.stealing.nodes;
  head_.batch_group = nullptr;
}

std::vector<Range> WorkStealing::zones(int64_t batch_size) const {
  const Stage& stage = plan_.stages.front();
  const std::vector<Range> shares = share_positions(stage, {0, batch_size});
  // It may take a zone's half on either side, and has the joined pieces' results as well.
  const auto room = [&](size_t i) {
    const int64_t most = stage.replicas[i].most;
    return most >= plan_.batch_size ? most : (most - shares[i].size()) / 4;
  };
  std::vector<Range> zones;
  for (size_t i = 0; i + 1 < shares.size(); ++i) {
    const int64_t half =
        std::min({shares[i].size() / Stealing::kSharePerHalfZone,
                  shares[i + 1].size() / Stealing::kSharePerHalfZone, room(i), room(i + 1)});
    const int64_t whole_pieces = half - half % plan_.stealing.rows;
    zones.push_back({shares[i].end - whole_pieces, shares[i].end + whole_pieces});
  }
  return zones;
}

Range WorkStealing::reach(int64_t batch_size) const {
  const std::vector<Range> all = zones(batch_size);
  return {own_ == 0 ? 0 : all[own_ - 1].begin,
          own_ == std::ssize(all) ? batch_size : all[own_].end};
}

Range WorkStealing::rows_of(int replica) const {
  const auto border = [&](int index) {
    return zones_[index].begin + claims_.taken_by_lower(index) * plan_.stealing.rows;
  };
  return {replica == 0 ? 0 : border(replica - 1),
          replica == std::ssize(zones_) ? batch_size_ : border(replica)};
}

void WorkStealing::take_pieces(const std::function<void(Range)>& run) const {
  const int64_t size = plan_.stealing.rows;
  const auto take = [&](int border, Claims::Side side) {
    return border >= 0 && border < std::ssize(zones_) &&
           claims_.take(border, side, zones_[border].size() / size);
  };
  Range own{own_ == 0 ? 0 : zones_[own_ - 1].end,
            own_ == std::ssize(zones_) ? batch_size_ : zones_[own_].begin};
  run(own);
  for (int64_t before = -1; std::exchange(before, own.size()) != own.size();) {
    if (take(own_, Claims::Side::lower)) {
      own.end += size;
      run({own.end - size, own.end});
    }
    if (take(own_ - 1, Claims::Side::upper)) {
      own.begin -= size;
      run({own.begin, own.begin + size});
    }
  }
}

ValueMap WorkStealing::forward(const Step& step, const ValueMap& values) {
  batch_size_ = step.batch_size;
  zones_ = zones(batch_size_);
  claims_.begin_round();
  Step own = step;
  take_pieces([&, first = reach(batch_size_).begin](Range rows) {
    own.positions = rows;
    Piece piece{rows, StageRun(head_, own)};
    piece.results = piece.run.forward(some_rows(values, first, rows));
    if (pieces_.empty() || rows.begin > pieces_.back().rows.begin) {
      pieces_.push_back(std::move(piece));
    } else {
      pieces_.push_front(std::move(piece));
    }
  });

  std::map<ValueId, Tensors> parts;
  for (Piece& piece : pieces_) {
    for (auto& [value, tensor] : std::exchange(piece.results, {}))
      parts[value].push_back(std::move(tensor));
  }
  ValueMap joined;
  for (auto& [value, tensors] : parts) joined[value] = at::cat(std::exchange(tensors, {}));
  own.positions = rows_of(own_);
  return rest_.emplace(tail_, own).forward(std::move(joined));
}

void WorkStealing::backward(ValueMap gradients) {
  const auto nothing = [](NodeId) {};
  gradients = rest_->backward(std::move(gradients), nothing);
  rest_.reset();
  for (const int64_t first = pieces_.front().rows.begin; !pieces_.empty(); pieces_.pop_back())
    pieces_.back().run.backward(some_rows(gradients, first, pieces_.back().rows), nothing);
}

}  // namespace abreast::engine
