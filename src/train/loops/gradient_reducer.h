#pragma once

#include "runtime/executor/model_part.h"
#include "runtime/sharding/gradient_hook.h"

namespace abreast::engine {

// Reduces the gradients of a program's own backward passes, so that each .grad ends up as it would
// on one device. The ranks' terms are added up in the store's buckets. Where the transport can
// overlap, a bucket is reduced as soon as it and all before it are full, and the rest as the pass
// ends.
//
// A pooled parameter's terms are reduce-scattered by its pool instead. Those of one that has thawed
// since the plan was made are reduced at once.
//
// Every rank runs the same autograd graph, so all of them come to the same calls in the same order.
class GradientReducer {
 public:
  // `tensors` are the model's own, by parameter. `before_pass` is called before a pass's first
  // term.
  GradientReducer(ModelPart& model, Tensors tensors, sharding::PartitionPtr ranks,
                  std::function<void()> before_pass);
  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;

  // Takes on any parameter that needs gradients now. It forgets a pass that an exception has ended.
  void prepare();
  // While it is set, a pass leaves each .grad as the sum of the ranks' terms, which is only reduced
  // if something reads it. That saves the traffic of all but the last pass of an accumulation.
  void hold_back(bool holds) { holds_back_ = holds; }
  // Leaves the gradients to autograd from now on.
  void release();
  // A tensor to be a parameter's .grad, in the memory that the plan has set aside for that.
  at::Tensor make_gradient(ParameterId id) {
    return is_in_bucket(id) ? lend(id) : new_gradient(id);
  }

 private:
  class Sink;
  struct Slot {
    std::shared_ptr<void> diversion;
    bool has_gradient = false;  // so far in this pass, or from an earlier one
    bool has_terms = false;     // if not, its memory holds nothing yet
    bool is_full = false;
    // That of the last .grad, which the program may still hold when the slot is next needed.
    c10::weak_intrusive_ptr<c10::StorageImpl> lent{c10::intrusive_ptr<c10::StorageImpl>()};
  };
  enum class Stage { idle, filling, reducing };

  bool is_in_bucket(ParameterId id) const;
  void begin_pass();
  Slot& open(ParameterId id);
  void open_bucket(size_t bucket);
  at::Tensor terms(ParameterId id);
  void add(ParameterId id, const at::Tensor& gradient);
  void add_directly(ParameterId id, const at::Tensor& gradient);
  at::Tensor new_gradient(ParameterId id);
  void start(size_t bucket);
  void finish();
  at::Tensor lend(ParameterId id);
  void take_back(ParameterId id);
  bool resume_held(ParameterId id);

  ModelPart& model_;
  const ParameterStore& store_;
  Tensors tensors_;
  sharding::PartitionPtr ranks_;
  std::function<void()> before_pass_;
  std::vector<Slot> slots_;
  std::vector<std::vector<ParameterId>> members_;  // of each bucket
  std::vector<Stage> stages_;
  size_t next_bucket_ = 0;
  bool holds_back_ = false;
  std::optional<int> task_;  // autograd's number for the pass whose end it awaits
};

}  // namespace abreast::engine
