#include "train/optim/optimizer.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "kernels/matrix.h"
#include "runtime/device/threads.h"
#include "train/optim/composed_rules.h"

namespace abreast::engine {
namespace {

struct Entry {
  std::string_view class_name;
  double learning_rate;
  double weight_decay;
  std::shared_ptr<const UpdateRule> (*make)(Settings&);
};

constexpr std::array kOptimizers{
    Entry{"SGD", 0.01, 0, make_sgd},
    Entry{"Adam", 0.001, 0, make_adam},
    Entry{"AdamW", 0.001, 0.004, make_adam},
    Entry{"RMSprop", 0.001, 0, make_rmsprop},
    Entry{"Adadelta", 0.001, 0, make_adadelta},
    Entry{"Adagrad", 0.001, 0, make_adagrad},
    Entry{"Adamax", 0.001, 0, make_adamax},
    Entry{"Ftrl", 0.001, 0, make_ftrl},
    Entry{"Lion", 0.001, 0, make_lion},
    Entry{"Nadam", 0.001, 0, make_nadam},
};

void apply_in_parts(const UpdateRule& rule, const Update& update) {
  constexpr int64_t kUnit = kernels::kColumnMultiple;
  Parts(update.weights.numel() / kUnit, /*least_size=*/1024).run([&](int64_t, Range units) {
    rule.apply_on_cpu(update.part({units.begin * kUnit, units.end * kUnit}));
  });
}

// The rules' kernels decay every weight or none.
void decay_apart(const ParameterStore::Flat& bucket, Range mine, double decay) {
  int64_t begin = 0;
  const auto decay_until = [&](int64_t end) {
    const Range run = intersection({begin, end}, mine);
    if (!run.empty()) bucket.values.slice(0, run.begin, run.end).mul_(1 - decay);
  };
  for (const Range spared : bucket.undecayed) {
    decay_until(spared.begin);
    begin = spared.end;
  }
  decay_until(bucket.size);
}

}  // namespace

OptimizerSpec read_rate_and_clipping(Settings& settings, double default_rate) {
  OptimizerSpec spec;
  if (const Json* rate = settings.raw("learning_rate"); rate != nullptr && rate->is_object()) {
    spec.schedule = read_schedule(settings.nested("learning_rate", ""));
  }
  spec.learning_rate =
      spec.schedule ? spec.schedule(0) : settings.number("learning_rate", default_rate);
  spec.clipping = read_clipping(settings);
  return spec;
}

OptimizerSpec read_optimizer(Settings settings) {
  const auto* entry = std::ranges::find(kOptimizers, settings.kind(),
                                        [](const Entry& e) { return lowercase(e.class_name); });
  if (entry == kOptimizers.end()) {
    throw bad_input("{} is not supported", settings.owner())
        .with_hint("name another with --optimizer, such as adam; docs/keras.md lists them");
  }
  settings.allow_only("use_ema", {"false"});
  settings.skip({"name", "ema_momentum", "ema_overwrite_frequency"});
  OptimizerSpec spec = read_rate_and_clipping(settings, entry->learning_rate);
  spec.class_name = entry->class_name;
  spec.weight_decay = settings.number("weight_decay", entry->weight_decay);
  spec.rule = entry->make(settings);
  settings.finish();
  return spec;
}

Optimizer::Optimizer(OptimizerSpec spec, const ParameterStore& store)
    : loss_scale(spec.first_loss_scale),
      spec_(std::move(spec)),
      store_(store),
      slots_(spec_.slot_count()) {
  int64_t bytes = 0;
  for (const ParameterStore::Flat& bucket : store.buckets()) {
    if (bucket.values.defined() && !bucket.values.is_cpu())
      bytes += store.updated_by(bucket, store.id()).size() * bucket.values.element_size();
  }
  store.reserve(bytes * std::ssize(slots_));
  for (std::vector<at::Tensor>& slot : slots_) {
    for (const ParameterStore::Flat& bucket : store.buckets()) {
      const bool is_held = bucket.values.defined();
      slot.push_back(is_held
                         ? bucket.values.new_empty({store.updated_by(bucket, store.id()).size()})
                         : at::Tensor());
    }
  }
  clear_state();
}

void Optimizer::step() {
  const double rate = this->rate();
  ++iterations_;
  if (spec_.user) {
    spec_.user->step(rate);
    store_.clear_gradients();
    return;
  }
  store_.before_update();
  for (size_t i = 0; i < store_.buckets().size(); ++i) {
    const ParameterStore::Flat& bucket = store_.buckets()[i];
    if (!bucket.values.defined() || bucket.size == 0) continue;
    const Range mine = store_.updated_by(bucket, store_.id());
    Update update{.weights = bucket.values.slice(0, mine.begin, mine.end),
                  .gradients = bucket.gradients.slice(0, mine.begin, mine.end),
                  .iteration = iterations_,
                  .rate = rate,
                  .decay = spec_.weight_decay * rate};
    if (update.decay != 0 && !bucket.undecayed.empty())
      decay_apart(bucket, mine, std::exchange(update.decay, 0));
    for (const std::vector<at::Tensor>& slot : slots_) update.slots.push_back(slot[i]);
    if (!update.weights.is_cpu() || update.weights.dtype() != at::kFloat) {
      spec_.rule->apply_with_libtorch(update);
      bucket.gradients.zero_();
      continue;
    }
    apply_in_parts(*spec_.rule, update);
    if (mine.begin > 0) bucket.gradients.slice(0, 0, mine.begin).zero_();
    if (mine.end < bucket.size) bucket.gradients.slice(0, mine.end).zero_();
  }
}

void Optimizer::amend(const OptimizerSpec& spec) {
  if (spec.slot_count() != spec_.slot_count()) {
    throw bad_input("a callback changed {} so that it needs other state", spec.class_name)
        .with_hint("begin with a momentum above 0, and keep it so");
  }
  std::tie(spec_.rule, spec_.clipping, spec_.weight_decay) =
      std::tie(spec.rule, spec.clipping, spec.weight_decay);
}

void Optimizer::clear_state() {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    for (const at::Tensor& state : slots_[slot]) {
      if (state.defined()) state.fill_(spec_.rule->first_value(slot));
    }
  }
}

StateRun Optimizer::run_on(int device, int slot, ParameterId id) const {
  const auto& [index, elements] = store_.place(id);
  const ParameterStore::Flat& bucket = store_.buckets()[index];
  if (!std::ranges::binary_search(bucket.devices, device)) return {.device = device};
  const Range theirs = store_.updated_by(bucket, device);
  const Range both = intersection(elements, theirs);
  StateRun run{device, {both.begin - elements.begin, both.end - elements.begin}};
  if (device == store_.id() && !both.empty()) {
    run.tensor = slots_[slot][index].narrow(0, both.begin - theirs.begin, both.size());
  }
  return run;
}

StateRun Optimizer::own_run(int slot, ParameterId id) const {
  StateRun run = run_on(store_.id(), slot, id);
  if (store_.is_pooled(id)) run.elements = store_.own_run(id).elements;
  return run;
}

std::vector<StateRun> Optimizer::runs(int slot, ParameterId id) const {
  std::vector<StateRun> runs;
  if (store_.is_pooled(id)) {
    runs = store_.runs(id);
    for (StateRun& run : runs) run.tensor = run_on(run.device, slot, id).tensor;
    return runs;
  }
  for (const int device : store_.buckets()[store_.place(id).bucket].devices) {
    runs.push_back(run_on(device, slot, id));
    if (!store_.is_sharded()) break;
  }
  return runs;
}

}  // namespace abreast::engine
