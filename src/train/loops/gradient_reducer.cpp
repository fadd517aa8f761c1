#include "train/loops/gradient_reducer.h"

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include "runtime/sharding/pooled_tensor.h"

namespace abreast::engine {

class GradientReducer::Sink final : public sharding::GradientSink {
 public:
  Sink(GradientReducer& reducer, ParameterId id) : reducer_(reducer), id_(id) {}

  // A gradient that is to be differentiated, or that a hook is to find in .grad, goes through
  // autograd. It is then reduced on its own, when something first reads it.
  bool accepts() override {
    const at::Tensor& tensor = reducer_.tensors_[id_];
    if (!c10::GradMode::is_enabled() && !torch::autograd::impl::post_acc_grad_hooks(tensor))
      return true;
    reducer_.finish();
    return false;
  }
  bool is_only_rank() const override { return reducer_.ranks_->rows().size() == 1; }
  at::Tensor terms() override {
    return reducer_.is_in_bucket(id_) ? reducer_.terms(id_) : at::Tensor();
  }
  void add(const at::Tensor& gradient) override {
    reducer_.is_in_bucket(id_) ? reducer_.add(id_, gradient) : reducer_.add_directly(id_, gradient);
  }

 private:
  GradientReducer& reducer_;
  ParameterId id_;
};

GradientReducer::GradientReducer(ModelPart& model, Tensors tensors, sharding::PartitionPtr ranks,
                                 std::function<void()> before_pass)
    : model_(model),
      store_(model.store()),
      tensors_(std::move(tensors)),
      ranks_(std::move(ranks)),
      before_pass_(std::move(before_pass)),
      slots_(tensors_.size()),
      members_(store_.buckets().size()),
      stages_(members_.size()) {
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    if (is_in_bucket(id)) members_[store_.place(id).bucket].push_back(id);
  }
}

bool GradientReducer::is_in_bucket(ParameterId id) const {
  return store_.gradient(id).defined() && !store_.is_pooled(id);
}

void GradientReducer::prepare() {
  model_.executor().finish_reductions();
  std::ranges::fill(stages_, Stage::idle);
  std::tie(next_bucket_, task_) = std::pair(0, std::nullopt);
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    if (slots_[id].diversion || !tensors_[id].requires_grad()) continue;
    slots_[id].diversion = divert_gradients(tensors_[id], std::make_shared<Sink>(*this, id));
  }
}

void GradientReducer::release() {
  for (Slot& slot : slots_) slot.diversion.reset();
}

void GradientReducer::begin_pass() {
  if (task_) return;
  task_ = torch::autograd::get_current_graph_task_id();
  before_pass_();
  torch::autograd::Engine::get_default_engine().queue_callback([this] { finish(); });
}

// Reentrant checkpointing runs one pass inside another, and may come back to a bucket that has
// begun.
GradientReducer::Slot& GradientReducer::open(ParameterId id) {
  const size_t bucket = store_.place(id).bucket;
  if (stages_[bucket] == Stage::reducing) finish();
  begin_pass();
  if (stages_[bucket] == Stage::idle) open_bucket(bucket);
  return slots_[id];
}

// Every rank has the sums of earlier passes, and only the first may add them again.
void GradientReducer::open_bucket(size_t bucket) {
  stages_[bucket] = Stage::filling;
  for (const ParameterId id : members_[bucket]) {
    Slot& slot = slots_[id];
    slot.is_full = !slot.diversion || !tensors_[id].requires_grad();
    if (resume_held(id)) continue;
    const at::Tensor earlier = tensors_[id].grad();
    const bool is_in_place =
        earlier.defined() && earlier.has_storage() && earlier.is_contiguous() &&
        earlier.storage().unsafeGetStorageImpl() == slot.lent._unsafe_get_target() &&
        earlier.const_data_ptr() == store_.gradient(id).const_data_ptr();
    if (!is_in_place) take_back(id);
    const at::Tensor term =
        earlier.defined() ? local_term(earlier, *ranks_, "a gradient") : earlier;
    if (term.defined() && !is_in_place) store_.gradient(id).zero_().add_(term.detach());
    slot.has_gradient = earlier.defined();
    slot.has_terms = term.defined();
  }
}

// Returns whether the slot still has this rank's terms from a pass that was held back.
bool GradientReducer::resume_held(ParameterId id) {
  at::Tensor& earlier = tensors_[id].mutable_grad();
  if (!earlier.defined() || !sharding::is_partial(earlier) ||
      local_term(earlier, *ranks_, "a gradient").const_data_ptr() !=
          store_.gradient(id).const_data_ptr())
    return false;
  earlier.reset();
  take_back(id);
  return slots_[id].has_gradient = slots_[id].has_terms = true;
}

at::Tensor GradientReducer::terms(ParameterId id) {
  Slot& slot = open(id);
  slot.has_gradient = true;
  return std::exchange(slot.has_terms, true) ? store_.gradient(id) : store_.gradient(id).zero_();
}

void GradientReducer::add(ParameterId id, const at::Tensor& gradient) {
  Slot& slot = open(id);
  slot.has_gradient |= gradient.defined();
  slot.is_full = true;
  const at::Tensor term =
      gradient.defined() ? local_term(gradient, *ranks_, "a gradient") : gradient;
  if (term.defined() && !slot.has_terms && term.layout() == at::kStrided) {
    store_.gradient(id).copy_(term);
    slot.has_terms = true;
  } else if (term.defined()) {
    terms(id).add_(term);
  }
  const auto is_full = [&](ParameterId member) { return slots_[member].is_full; };
  while (model_.plan().overlap && next_bucket_ < stages_.size() &&
         stages_[next_bucket_] == Stage::filling &&
         std::ranges::all_of(members_[next_bucket_], is_full)) {
    start(next_bucket_++);
  }
}

void GradientReducer::add_directly(ParameterId id, const at::Tensor& gradient) {
  begin_pass();
  if (!gradient.defined()) return;
  at::Tensor& sum = tensors_[id].mutable_grad();
  if (!sum.defined()) sum = new_gradient(id);
  sharding::accumulate(sum, gradient);
}

// As in lend() and take_back(), a program that has kept the last one goes on with a copy.
at::Tensor GradientReducer::new_gradient(ParameterId id) {
  const at::Tensor& planned = store_.gradient(id);
  if (!planned.defined()) return at::zeros_like(tensors_[id].detach());
  if (const auto kept = slots_[id].lent.lock())
    static_cast<sharding::PooledStorage&>(*kept).copy_shard();
  at::Tensor gradient =
      sharding::pooled_like(planned, sharding::PooledStorage::of(planned)->write().zero_());
  slots_[id].lent = gradient.storage().getWeakStorageImpl();
  return gradient;
}

void GradientReducer::start(size_t bucket) {
  for (const ParameterId id : members_[bucket]) {
    if (!slots_[id].has_terms) store_.gradient(id).zero_();
  }
  stages_[bucket] = Stage::reducing;
  if (!holds_back_) model_.executor().start_reducing(static_cast<int>(bucket));
}

void GradientReducer::finish() try {
  if (!std::exchange(task_, std::nullopt)) return;
  for (size_t bucket = std::exchange(next_bucket_, 0); bucket < stages_.size(); ++bucket) {
    if (stages_[bucket] == Stage::filling) start(bucket);
  }
  model_.executor().finish_reductions();
  for (size_t bucket = 0; bucket < stages_.size(); ++bucket) {
    if (std::exchange(stages_[bucket], Stage::idle) == Stage::idle) continue;
    for (const ParameterId id : members_[bucket]) {
      if (!slots_[id].has_gradient) continue;
      at::Tensor& gradient = tensors_[id].mutable_grad();
      if (slots_[id].lent.expired()) gradient = lend(id);
      if (holds_back_) gradient = sharding::make_partial(gradient, ranks_);
    }
  }
} catch (const Error&) {
  remember_current_exception();
  throw;
}

// The tensor has a storage of its own, which lies in the bucket, so that its views can be told
// apart from those of other gradients.
at::Tensor GradientReducer::lend(ParameterId id) {
  const at::Tensor& slot = store_.gradient(id);
  const auto keep_alive = [](void* bucket) { delete static_cast<at::Tensor*>(bucket); };
  const c10::Storage storage({}, slot.nbytes(),
                             {slot.data_ptr(), new at::Tensor(slot), keep_alive, slot.device()},
                             slot.storage().allocator(), /*resizable=*/false);
  slots_[id].lent = storage.getWeakStorageImpl();
  return slot.new_empty({0}).set_(storage, 0, slot.sizes(), slot.strides());
}

// A program that has kept an old gradient, as for gradient surgery, goes on with a copy.
void GradientReducer::take_back(ParameterId id) {
  const c10::intrusive_ptr<c10::StorageImpl> kept = slots_[id].lent.lock();
  slots_[id].lent.reset();
  if (kept)
    kept->set_data_ptr_noswap(std::move(store_.gradient(id).clone().storage().mutable_data_ptr()));
}

}  // namespace abreast::engine
