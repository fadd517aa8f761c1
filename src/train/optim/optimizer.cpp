#include "train/optim/optimizer.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "kernels/matrix.h"
#include "runtime/device/threads.h"
#include "train/optim/composed_rules.h"
#include "train/optim/parameter_rules.h"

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
    Entry{"Adafactor", 0.001, 0, make_adafactor},
    Entry{"Adagrad", 0.001, 0, make_adagrad},
    Entry{"Adamax", 0.001, 0, make_adamax},
    Entry{"Ftrl", 0.001, 0, make_ftrl},
    Entry{"Lamb", 0.001, 0, make_lamb},
    Entry{"Lion", 0.001, 0, make_lion},
    Entry{"Muon", 0.001, 0.004, make_muon},
    Entry{"Nadam", 0.001, 0, make_nadam},
    Entry{"ScheduleFreeAdamW", 0.0025, 0, make_schedule_free_adamw},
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

std::optional<Averaging> read_averaging(Settings& settings) {
  const std::string interval = "ema_overwrite_frequency";
  const Averaging averaging{settings.number("ema_momentum", 0.99),
                            settings.has(interval) ? settings.positive(interval) : 0};
  return settings.flag("use_ema", false) ? std::optional(averaging) : std::nullopt;
}

}  // namespace

OptimizerSpec read_rate_and_clipping(Settings& settings, double default_rate,
                                     const RateSchedule& schedule) {
  OptimizerSpec spec;
  if (const Json* rate = settings.raw("learning_rate"); rate != nullptr && rate->is_object()) {
    spec.schedule = schedule ? schedule : read_schedule(settings.nested("learning_rate", ""));
  }
  spec.learning_rate =
      spec.schedule ? spec.schedule(0) : settings.number("learning_rate", default_rate);
  spec.clipping = read_clipping(settings);
  return spec;
}

OptimizerSpec read_optimizer(Settings settings, const RateSchedule& schedule) {
  const auto* entry = std::ranges::find(kOptimizers, settings.kind(),
                                        [](const Entry& e) { return lowercase(e.class_name); });
  if (entry == kOptimizers.end()) {
    throw bad_input("{} is not supported", settings.owner())
        .with_hint("name another with --optimizer, such as adam; docs/keras.md lists them");
  }
  settings.skip({"name"});
  OptimizerSpec spec = read_rate_and_clipping(settings, entry->learning_rate, schedule);
  spec.class_name = entry->class_name;
  if (!settings.is_null("weight_decay"))
    spec.weight_decay = settings.number("weight_decay", entry->weight_decay);
  spec.averaging = read_averaging(settings);
  if (settings.has("gradient_accumulation_steps"))
    spec.accumulated_steps = settings.positive("gradient_accumulation_steps");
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

void Optimizer::for_each_part(
    const std::function<void(Update, const ParameterStore::Flat&)>& visit) const {
  for (size_t i = 0; i < store_.buckets().size(); ++i) {
    const ParameterStore::Flat& bucket = store_.buckets()[i];
    if (!bucket.values.defined() || bucket.size == 0) continue;
    const Range mine = store_.updated_by(bucket, store_.id());
    Update part{.weights = bucket.values.slice(0, mine.begin, mine.end),
                .gradients = bucket.gradients.slice(0, mine.begin, mine.end)};
    for (const std::vector<at::Tensor>& slot : slots_) part.slots.push_back(slot[i]);
    visit(std::move(part), bucket);
  }
}

bool Optimizer::prepare_gradients() const {
  if (spec_.accumulated_steps == 1) return true;
  if ((iterations_ + 1) % spec_.accumulated_steps != 0) return false;
  for_each_part([&](const Update& part, const auto&) {
    part.gradients.add_(part.slots[spec_.accumulator_slot()]).div_(spec_.accumulated_steps);
  });
  return true;
}

// As in Keras, a schedule and the averages follow every step, and the rule counts only its updates.
void Optimizer::step() {
  const double rate = this->rate();
  const int64_t updates = iterations_++ / spec_.accumulated_steps;
  if (spec_.user) {
    spec_.user->step(rate);
    store_.clear_gradients();
    return;
  }
  store_.before_update();
  const bool is_due = iterations_ % spec_.accumulated_steps == 0;
  if (spec_.accumulated_steps > 1) {
    for_each_part([&](const Update& part, const auto&) {
      const at::Tensor& sum = part.slots[spec_.accumulator_slot()];
      is_due ? sum.zero_() : sum.add_(part.gradients);
    });
  }
  const Update common{.iteration = updates + 1, .rate = rate, .decay = spec_.weight_decay * rate};
  if (!is_due) {
    store_.clear_gradients();
  } else if (spec_.takes_whole_parameters()) {
    update_parameters(common);
  } else {
    update_buckets(common);
  }
  if (!spec_.averaging) return;
  const auto [momentum, interval] = *spec_.averaging;
  for_each_part([&, weight = updates == 0 ? 1 : 1 - momentum](const Update& part, const auto&) {
    part.slots[spec_.average_slot()].lerp_(part.weights, weight);
  });
  if (interval > 0 && (updates + 1) % interval == 0) take_averages();
}

void Optimizer::update_buckets(const Update& common) const {
  for_each_part([&](Update update, const ParameterStore::Flat& bucket) {
    const Range mine = store_.updated_by(bucket, store_.id());
    std::tie(update.iteration, update.rate, update.decay) =
        std::tie(common.iteration, common.rate, common.decay);
    update.slots.resize(spec_.rule->slot_count());
    if (update.decay != 0 && !bucket.undecayed.empty())
      decay_apart(bucket, mine, std::exchange(update.decay, 0));
    if (!update.weights.is_cpu() || update.weights.dtype() != at::kFloat) {
      spec_.rule->apply_with_libtorch(update);
      bucket.gradients.zero_();
      return;
    }
    apply_in_parts(*spec_.rule, update);
    if (mine.begin > 0) bucket.gradients.slice(0, 0, mine.begin).zero_();
    if (mine.end < bucket.size) bucket.gradients.slice(0, mine.end).zero_();
  });
}

void Optimizer::update_parameters(const Update& common) const {
  for (ParameterId id = 0; id < store_.parameter_count(); ++id) {
    if (!store_.gradient(id).defined()) continue;
    Update update = common;
    std::tie(update.weights, update.gradients) = std::tie(store_.value(id), store_.gradient(id));
    update.name = store_.name(id);
    update.decays = store_.decays(id);
    for (int slot = 0; slot < spec_.rule->slot_count(); ++slot)
      update.slots.push_back(own_run(slot, id).tensor.view_as(update.weights));
    spec_.rule->apply_with_libtorch(update);
  }
  store_.clear_gradients();
}

void Optimizer::take_averages() {
  store_.before_update();
  for_each_part([&](const Update& part, const auto&) {
    part.weights.copy_(part.slots[spec_.average_slot()]);
  });
}

void Optimizer::swap_averages() {
  store_.before_update();
  // Between steps the gradients are zero, so they can lend their room.
  for_each_part([&](const Update& part, const auto&) {
    const at::Tensor& averages = part.slots[spec_.average_slot()];
    part.gradients.copy_(part.weights);
    part.weights.copy_(averages);
    averages.copy_(part.gradients);
    part.gradients.zero_();
  });
}

void Optimizer::amend(const OptimizerSpec& spec) {
  if (spec.slot_count() != spec_.slot_count() ||
      spec.accumulated_steps != spec_.accumulated_steps) {
    throw bad_input("a callback changed {} so that it needs other state", spec.class_name)
        .with_hint("settle that before training. A momentum must begin above 0, and stay so");
  }
  std::tie(spec_.rule, spec_.clipping, spec_.weight_decay, spec_.averaging) =
      std::tie(spec.rule, spec.clipping, spec.weight_decay, spec.averaging);
}

void Optimizer::clear_state() {
  for_each_part([&](const Update& part, const auto&) {
    for (int slot = 0; slot < std::ssize(part.slots); ++slot) {
      if (slot < spec_.average_slot()) {
        spec_.rule->clear(slot, part.slots[slot], part.weights);
      } else {
        part.slots[slot].zero_();
      }
    }
  });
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
