#include "train/loops/fit.h"

#include "base/text.h"
#include "train/loops/callback_client.h"
#include "train/loops/inference.h"
#include "train/loops/step_loop.h"
#include "train/trainer/replica_check.h"

namespace abreast::engine {
namespace {

// The metric that the job monitors, under its name in the history. Throws if there is none such.
Metric monitored_metric(const Monitoring& monitoring, const Objective& objective,
                        bool has_validation) {
  const std::string usual = has_validation ? "val_loss" : "loss";
  const std::string wanted = monitoring.score.empty() ? usual : monitoring.score;
  std::vector<std::string> names;
  for (const Metric& metric : objective.metrics()) {
    if (names.emplace_back(metric.name) == wanted ||
        (has_validation && metric.name != Objective::kGradientNorm &&
         names.emplace_back("val_" + metric.name) == wanted)) {
      return {wanted, metric.is_better_higher};
    }
  }
  throw bad_input("--monitor: there is no score '{}'", wanted)
      .with_hint("this run has " + list_some(names, 30));
}

// A checkpoint comes before the callbacks and the validation of its step, so a run that resumes
// from it repeats those.
class FitLoop {
 public:
  FitLoop(Trainer& trainer, const JobData& data)
      : trainer_(trainer),
        worker_(trainer.worker()),
        config_(trainer.job().training),
        validation_(data.validation()),
        callbacks_(trainer),
        batches_(*data.training(), trainer.model().plan().batch_size, config_.seed,
                 trainer.job().data.shuffle),
        epoch_length_(config_.steps_per_epoch.value_or(batches_.steps_per_epoch())),
        last_step_(config_.last_step(batches_.steps_per_epoch())),
        first_rate_(trainer.spec().optimizer->learning_rate) {
    check_position(worker_.step, last_step_, "--out");
    if (config_.monitoring.is_on())
      monitored_ =
          monitored_metric(config_.monitoring, *trainer.objective(), validation_.has_value());
    trainer.optimizer().set_learning_rate(
        lowered_rate(config_.monitoring, trainer.monitor(), first_rate_));
    trainer.on_checkpoint([this] { return callbacks_.state(); });
  }

  bool run() try {
    if (run_epochs() == Outcome::interrupted) {
      run_callbacks(CallbackRequest::Kind::stopped);
      return false;
    }
    take_averages();
    restore_best();
    run_callbacks(CallbackRequest::Kind::end);
    return true;
  } catch (const Error& error) {
    // All workers find this at the same step.
    if (error.failure() == Failure::not_finite && restore_best()) save_before_failing();
    throw;
  }

 private:
  enum class Outcome { goes_on, stopped_early, interrupted };

  Outcome run_epochs() {
    const int64_t epochs = divide_up(last_step_, epoch_length_);
    Outcome outcome =
        run_callbacks(CallbackRequest::Kind::begin) ? Outcome::stopped_early : Outcome::goes_on;
    for (int64_t epoch = std::max<int64_t>(1, divide_up(worker_.step, epoch_length_));
         epoch <= epochs && outcome == Outcome::goes_on; ++epoch) {
      trainer_.begin_epoch(
          fmt::format("epoch {}/{}", config_.initial_epoch + epoch, config_.initial_epoch + epochs),
          {(epoch - 1) * epoch_length_, std::min(epoch * epoch_length_, last_step_)});
      outcome = run_epoch(epoch);
      trainer_.reset_metrics();
    }
    return outcome;
  }

  Outcome run_epoch(int64_t epoch) {
    const Range steps = trainer_.epoch_steps();
    const auto take_step = [&](BatchShape shape, const FetchSlice& fetch) {
      trainer_.train_step(shape, fetch);
    };
    if (worker_.step > steps.begin) run_step_callbacks();  // those of the checkpoint's step
    const int64_t every = config_.validation_interval;
    for (int64_t end = std::max(worker_.step, steps.begin + 1); end <= steps.end; ++end) {
      end = every > 0 ? std::min(round_up(end, every), steps.end) : steps.end;
      if (!is_told_to_stop_ &&
          !run_steps(trainer_, batches_, end, take_step, [&] { return after_step(); }) &&
          !is_told_to_stop_)
        return Outcome::interrupted;
      if (const Outcome outcome = validate_and_record(config_.initial_epoch + epoch);
          outcome != Outcome::goes_on)
        return outcome;
    }
    return Outcome::goes_on;
  }

  // This and the next return whether to go on.
  bool after_step() {
    if (!trainer_.serve_requests()) return false;
    if (is_replica_check_due(worker_.step)) trainer_.check_replicas();
    if (worker_.step == last_step_) trainer_.save_checkpoint();
    return run_step_callbacks();
  }

  bool run_step_callbacks() {
    if (config_.callback_level != CallbackLevel::each_step) return true;
    trainer_.pause();
    is_told_to_stop_ = run_callbacks(CallbackRequest::Kind::step, trainer_.metrics().scores());
    return !is_told_to_stop_;
  }

  Outcome validate_and_record(int64_t epoch) {
    Scores scores = trainer_.metrics().scores();
    if (validation_ && epoch % config_.validation_epochs == 0) {
      const std::optional<Scores> held_out = validate(trainer_, *validation_);
      if (!held_out) return Outcome::interrupted;
      for (const auto& [name, value] : *held_out) {
        if (name != Objective::kGradientNorm) scores.emplace_back("val_" + name, value);
      }
    }
    if (config_.monitoring.plateau_patience)
      scores.emplace_back("learning_rate", trainer_.optimizer().spec().learning_rate);
    if (config_.validation_interval > 0) scores.emplace(scores.begin(), "step", worker_.step);

    MonitorDecision decision{trainer_.monitor()};
    const auto score = std::ranges::find(scores, monitored_.name, &Scores::value_type::first);
    if (config_.monitoring.is_on() && score != scores.end()) {
      decision = judge(config_.monitoring, trainer_.monitor(), score->second,
                       monitored_.is_better_higher, worker_.step);
    }
    if (decision.stops) trainer_.save_checkpoint();
    trainer_.record_epoch(epoch, scores);
    apply(decision);
    const bool stops = decision.stops || is_told_to_stop_;
    const bool ends_epoch = stops || worker_.step == trainer_.epoch_steps().end;
    const bool is_told = ends_epoch && run_callbacks(CallbackRequest::Kind::epoch, scores);
    return stops || is_told ? Outcome::stopped_early : Outcome::goes_on;
  }

  // Returns whether a callback has asked to stop. After a step or an epoch, there is then a
  // checkpoint.
  bool run_callbacks(CallbackRequest::Kind kind, const Scores& scores = {}) {
    const CallbackRequest request{kind, worker_.step, epoch_length_, last_step_, 0, scores};
    return callbacks_.run(request, [&] {
      if (!is_told_to_stop_) announce("stopping early: a callback asked for it");
      if (kind == CallbackRequest::Kind::step || kind == CallbackRequest::Kind::epoch)
        trainer_.save_checkpoint();
    });
  }

  void apply(const MonitorDecision& decision) {
    const MonitorState& state = trainer_.monitor() = decision.state;
    if (trainer_.best_weights() != nullptr && decision.is_best) trainer_.best_weights()->keep();
    if (decision.stops)
      announce(fmt::format("stopping early: {} has not improved since step {}", monitored_.name,
                           state.best.step));
    const double rate = lowered_rate(config_.monitoring, state, first_rate_);
    if (!decision.lowers_rate || rate == trainer_.optimizer().spec().learning_rate) return;
    trainer_.optimizer().set_learning_rate(rate);
    announce(fmt::format("{} is on a plateau, so the learning rate is now {:.3g}", monitored_.name,
                         rate));
  }

  // The last checkpoint has the weights from before this, so a longer run goes on from those.
  void take_averages() {
    if (!trainer_.optimizer().spec().averaging || trainer_.optimizer().iterations() == 0) return;
    if (LiveState* live = trainer_.live_state()) live->forget();
    trainer_.optimizer().take_averages();
    trainer_.model().executor().gather_shards();
  }

  bool restore_best() {
    const MonitorState::Record& best = trainer_.monitor().best;
    if (trainer_.best_weights() == nullptr || best.step == 0) return false;
    if (LiveState* live = trainer_.live_state()) live->forget();
    trainer_.best_weights()->restore();
    announce(fmt::format("the model has the weights of step {}, where {} was {:.4g}", best.step,
                         monitored_.name, best.score));
    return true;
  }

  void save_before_failing() {
    trainer_.optimizer().clear_state();
    trainer_.save_result();
    if (worker_.id == worker_.leader)
      worker_.ask(CallbackRequest{.kind = CallbackRequest::Kind::salvage});
    worker_.gather(worker_.active, {0});  // nobody fails until the model is on the disk
  }

  void announce(const std::string& message) const {
    worker_.announce(Event{"monitor", "", worker_.step, message});
  }

  Trainer& trainer_;
  Worker& worker_;
  const TrainingConfig& config_;
  const std::optional<Source>& validation_;
  CallbackClient callbacks_;
  Batches batches_;
  int64_t epoch_length_;
  int64_t last_step_;
  double first_rate_;
  Metric monitored_;
  bool is_told_to_stop_ = false;
};

}  // namespace

void check_fit(Trainer& trainer, const JobData& data) {
  const ModelSpec& spec = trainer.spec();
  const TrainingConfig& config = trainer.job().training;
  const Graph& graph = spec.architecture.graph;
  const std::vector<bool> learns = graph.values_needing_gradients();
  if (std::ranges::none_of(graph.outputs, [&](ValueId output) { return learns[output]; }))
    throw bad_input("{} has no trainable weights", spec.name);
  for (const auto& [is_given, option] : config.validation_options()) {
    if (is_given && data.training() && !data.validation())
      throw bad_input("{} needs data to validate on", option);
  }
  if (config.validates_averages && !spec.optimizer->averaging)
    throw bad_input("SwapEMAWeights needs an optimizer with use_ema, and the engine's own step");
  if (config.monitoring.is_on() && data.training())
    monitored_metric(config.monitoring, *trainer.objective(), data.validation().has_value());
  if (config.monitoring.plateau_patience && spec.optimizer->schedule) {
    throw bad_input("--reduce-on-plateau cannot change a rate that follows a schedule")
        .with_hint("give a constant one with --learning-rate");
  }
}

bool fit(Trainer& trainer, const JobData& data) {
  return FitLoop(trainer, data).run();
}

}  // namespace abreast::engine
