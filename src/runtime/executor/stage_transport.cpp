#include "runtime/executor/stage_transport.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include "runtime/executor/elements.h"

namespace abreast::engine {
namespace {

// Returns the wanted rows of a tensor that holds the samples at `held`.
at::Tensor rows_at(const at::Tensor& tensor, Range held, Range wanted) {
  return tensor.narrow(0, wanted.begin - held.begin, wanted.size());
}

}  // namespace

StageTransport::StageTransport(const Graph& graph, const ParameterStore& store, Communicator& group,
                               Group devices)
    : graph_(graph), store_(store), group_(group), devices_(std::move(devices)) {}

void StageTransport::pass(const Action& action, const ValueMap& results) {
  const auto address = [&](const Piece& piece) {
    return Address(piece.stage, action.micro_batch, action.kind == Action::Kind::pass_gradients);
  };
  const auto shape = [&](const Piece& piece) {
    return batched(piece.positions.size(), graph_.shape_at(piece.value, length_));
  };
  const auto options = [&](const Piece& piece) {
    return store_.options().dtype(type_of(graph_, piece.value));
  };
  std::vector<Transfer> sends;
  for (const Piece& piece : action.sends) {
    const auto result = results.find(piece.value);
    const at::Tensor rows = result == results.end()
                                ? at::zeros(shape(piece), options(piece))
                                : rows_at(result->second, action.positions, piece.positions);
    if (rows.sizes() != at::IntArrayRef(shape(piece))) {
      throw bad_input("a value of shape {} would pass between stages that were planned for {}",
                      format_shape(rows.sizes().vec()), format_shape(shape(piece)))
          .with_hint("a split model needs samples of one shape: pad them to one length");
    }
    if (piece.peer == store_.id()) {
      arrivals_[address(piece)].push_back({piece.value, piece.positions, rows});
    } else {
      sends.push_back({rank_in(devices_, piece.peer), rows.contiguous()});
    }
  }
  const auto pending = std::make_shared<Work>();
  std::vector<Transfer> receives;
  for (const Piece& piece : action.receives) {
    if (piece.peer == store_.id()) continue;
    const at::Tensor rows = at::empty(shape(piece), options(piece));
    receives.push_back({rank_in(devices_, piece.peer), rows});
    arrivals_[address(piece)].push_back({piece.value, piece.positions, rows, pending});
  }
  *pending = group_.exchange(sends, receives);
  if (!sends.empty()) sends_.emplace_back(pending, std::move(sends));
}

ValueMap StageTransport::collect(const Action& action) {
  ValueMap whole;
  const auto entry =
      arrivals_.extract({action.stage, action.micro_batch, action.kind == Action::Kind::backward});
  if (!entry) return whole;
  // Pieces of a value do not overlap, but those of its gradient do if several stages read it.
  std::map<ValueId, int> pieces;
  for (const Arrival& arrival : entry.mapped()) ++pieces[arrival.value];
  for (const auto& [value, positions, tensor, pending] : entry.mapped()) {
    if (pending) pending->wait();
    at::Tensor& sum = whole[value];
    if (pieces[value] == 1) {
      sum = tensor;
      continue;
    }
    if (!sum.defined())
      sum = tensor.new_zeros(batched(action.positions.size(), graph_.shape_at(value, length_)));
    rows_at(sum, action.positions, positions).add_(tensor);
  }
  return whole;
}

void StageTransport::finish_sends() {
  for (const auto& [pending, tensors] : std::exchange(sends_, {})) pending->wait();
}

}  // namespace abreast::engine
