#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/checkpoint/loss_scale.h"
#include "runtime/executor/parameter_store.h"
#include "train/optim/lr_schedule.h"
#include "train/optim/update_rule.h"
#include "train/optim/weight_rules.h"

namespace abreast::engine {

// An optimizer that a program brings. It works on the store's tensors, and keeps its own state.
struct UserOptimizer {
  static constexpr ParameterId kNoParameter = -1;

  double learning_rate = 0;  // at first
  int state_copies = 0;      // of the weights
  int scratch_copies = 0;    // of a weight, while it updates that
  std::function<void(double rate)> step;
  // Its state as bytes: that of one parameter, or all that belongs to none.
  std::function<std::string(ParameterId)> save;
  // The pooled tensors of a parameter's state, which those bytes leave out and only number.
  std::function<std::vector<at::Tensor>(ParameterId)> pooled_state;
  // It finds such tensors in the file that the bytes came from.
  std::function<void(ParameterId, const std::string& bytes, const std::string& path)> load;
};

// An exponential moving average of the weights, which replaces them when training ends.
struct Averaging {
  double momentum = 0;
  int64_t overwrite_interval = 0;  // in updates; 0 for only at the end
};

struct OptimizerSpec {
  std::string class_name;    // as Keras spells it
  double learning_rate = 0;  // at first
  RateSchedule schedule;     // empty if that is constant
  Clipping clipping;
  double larc = 0;  // its eta; 0 for none
  double weight_decay = 0;
  std::optional<Averaging> averaging;
  int64_t accumulated_steps = 1;  // whose gradients' mean makes one update
  LossScale first_loss_scale;
  int64_t growth_steps = 2000;  // of the loss scale
  // It has one of these two.
  std::shared_ptr<const UpdateRule> rule;
  std::shared_ptr<const UserOptimizer> user;
  // If the parameters have hooks, this runs them on the whole batch's gradients.
  std::function<void()> run_gradient_hooks;

  // The copies of the weights that the engine keeps as state, and those that anyone keeps.
  int slot_count() const { return accumulator_slot() + (accumulated_steps > 1 ? 1 : 0); }
  int state_copies() const { return user ? user->state_copies : slot_count(); }
  // The rule's slots come first, and then these if it has them.
  int average_slot() const { return rule ? rule->slot_count() : 0; }
  int accumulator_slot() const { return average_slot() + (averaging ? 1 : 0); }
  bool takes_whole_parameters() const { return rule && rule->takes_whole_parameters(); }
};

// `schedule` stands in for a learning rate that is the user's code.
OptimizerSpec read_optimizer(Settings settings, const RateSchedule& schedule = {});
// Reads only the rate, its schedule and the clipping, which any optimizer can have.
OptimizerSpec read_rate_and_clipping(Settings& settings, double default_rate,
                                     const RateSchedule& schedule = {});

// An update rule and its state, over this worker's part of the buckets of a store.
class Optimizer {
 public:
  Optimizer(OptimizerSpec spec, const ParameterStore& store);

  // Returns whether the next step makes an update, and does not merely accumulate. If so, it leaves
  // in the store the gradients that the update will apply.
  bool prepare_gradients() const;
  // Applies or accumulates the store's gradients, and clears them.
  void step();
  // Replaces this worker's part of the weights with their averages.
  void take_averages();
  void swap_averages();

  const OptimizerSpec& spec() const { return spec_; }
  // Of the next step.
  double rate() const { return spec_.schedule ? spec_.schedule(iterations_) : spec_.learning_rate; }
  void set_learning_rate(double rate) { spec_.learning_rate = rate; }
  // Takes another's options, as far as Keras has them. Throws if it would need other state.
  void amend(const OptimizerSpec& spec);
  void clear_state();
  int64_t iterations() const { return iterations_; }
  void set_iterations(int64_t iterations) { iterations_ = iterations; }
  // The state that it keeps for a trainable parameter: this worker's, which may be none, and runs
  // that cover it all once.
  StateRun own_run(int slot, ParameterId id) const;
  std::vector<StateRun> runs(int slot, ParameterId id) const;

  LossScale loss_scale;  // used if the graph needs one

 private:
  // Calls visit(this worker's part of a bucket with all its slots, the bucket).
  void for_each_part(const std::function<void(Update, const ParameterStore::Flat&)>& visit) const;
  void update_buckets(const Update& common) const;
  void update_parameters(const Update& common) const;
  StateRun run_on(int device, int slot, ParameterId id) const;

  OptimizerSpec spec_;
  const ParameterStore& store_;
  std::vector<std::vector<at::Tensor>> slots_;  // by slot, then by bucket
  int64_t iterations_ = 0;
};

}  // namespace abreast::engine
