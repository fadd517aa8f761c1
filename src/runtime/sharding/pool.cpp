#include "runtime/sharding/pool.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "base/random.h"
#include "runtime/sharding/dispatch.h"
#include "runtime/sharding/pieces.h"

namespace abreast::engine::sharding {
namespace {

GatherRequest request_for(PooledStorage& storage, Range elements) {
  return {storage.source().shared(), elements, storage.type(), is_in_backward()};
}

uint64_t signature_of(const GatherRequest& request) {
  return RandomKey(request.source->layout()->size)
      .with(request.elements.begin)
      .with(request.bytes())
      .bits(0);
}

}  // namespace

Pool::Pool(const Options& options)
    : options_(options),
      gathers_(options.group, options.window_bytes),
      reductions_(options.group, options.replicas, options.window_bytes) {
  install_kernels();
  install_piecewise_gradients();
}

void Pool::before_collective(std::string_view operation, std::optional<uint64_t> signature) const {
  if (has_ended) {
    throw Error(Failure::user,
                "{} needs a tensor that was sharded over the workers, and that could not be "
                "gathered when they left",
                operation)
        .with_hint("use it before loop.finish(), or set TMPDIR to a folder with room for it");
  }
  if (check_collective) check_collective(is_in_backward() ? std::nullopt : signature);
}

at::Tensor Pool::gather_now(PooledStorage& storage, Range elements, std::string_view operation) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const GatherRequest request = request_for(storage, elements);
  before_collective(operation, signature_of(request));
  return gathers_.fetch(request);
}

at::Tensor Pool::gather(PooledStorage& storage, Range elements, std::string_view operation) {
  if (!storage.source().is_parameter() || options_.group == nullptr)
    return gather_now(storage, elements, operation);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const GatherRequest request = request_for(storage, elements);
  // A check makes a GPU's host wait, so a gather that was foreseen has none.
  before_collective(
      operation, gathers_.has_begun(request) ? std::nullopt : std::optional(signature_of(request)));
  return gathers_.take(request);
}

void Pool::reduce_scatter(ReduceQueue::Reduction reduction) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  before_collective("a gradient", RandomKey(reduction.elements.size()).bits(0));
  reductions_.add(std::move(reduction));
}

void Pool::finish_reductions() {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  reductions_.finish();
}

void Pool::note_loan(const PooledStorage::Ptr& storage) {
  std::erase_if(loans_, [](const auto& loan) { return loan.expired(); });
  loans_.emplace_back(storage);
  has_new_loans_ = true;
}

void Pool::note_cast(const PooledStorage::Ptr& cast) {
  if (casts_.size() == casts_.capacity())
    std::erase_if(casts_, [](const auto& other) { return other.expired(); });
  casts_.emplace_back(cast);
}

void Pool::end_loans() {
  for (const auto& loan : std::exchange(loans_, {})) {
    if (const PooledStorage::Ptr storage = loan.lock()) storage->end_loan();
  }
}

// Code may have written through a pointer that it was lent.
void Pool::before_operator() {
  if (!std::exchange(has_new_loans_, false)) return;
  gathers_.clear();
  if (!options_.device.is_cpu()) end_loans();
}

void Pool::before_update() {
  gathers_.clear();
  for (const auto& weak : std::exchange(casts_, {})) {
    if (const PooledStorage::Ptr cast = weak.lock()) cast->read();
  }
  end_loans();
}

}  // namespace abreast::engine::sharding
