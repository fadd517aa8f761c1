#include "worker/fitting.h"

#include "base/text.h"
#include "worker/replica_check.h"

namespace abreast {
namespace {

// A checkpoint comes before the review of its step, so a run that goes on from one repeats that.
class Fitting {
 public:
  Fitting(const Job& job, const Lesson& lesson)
      : job_(job),
        loops_(lesson.loops),
        model_(loops_.model()),
        worker_(model_.worker()),
        validation_(lesson.validation),
        objective_(lesson.objective),
        optimizer_(lesson.optimizer),
        save_result_(lesson.save_result),
        check_replicas_(lesson.check_replicas),
        callbacks_(job.reviews, worker_, optimizer_, lesson.access),
        batches_(lesson.data, model_.plan().batch_size, job.seed, job.shuffle),
        last_step_(job.last_step(batches_.steps_per_epoch())),
        first_rate_(optimizer_.spec().learning_rate),
        state_(job.position.monitor),
        saved_step_(job.position.steps) {
    check_position(saved_step_, last_step_, "--out");
    if (job.monitoring.is_on())
      std::tie(gauge_, score_name_) = monitored(job.monitoring, objective_, validation_ != nullptr);
    if (job.monitoring.keeps_best) best_.emplace(model_.graph(), model_.store());
    if (saved_step_ > 0) {
      load_checkpoint(job.files.checkpoint, model_, optimizer_, best_ ? &*best_ : nullptr);
      optimizer_.set_iterations(job.position.optimizer_iterations);
      optimizer_.loss_scale = job.position.loss_scale;
      const SharedFile& file = job.files.checkpoint;
      const std::string objects =
          TensorFile::open(file.descriptor, file.name).read_bytes(kObjectsTensor);
      if (lesson.access.objects.load && !objects.empty()) lesson.access.objects.load(objects);
    }
    optimizer_.set_learning_rate(lowered_rate(job.monitoring, state_, first_rate_));
    worker_.journal.set_step(worker_.step = saved_step_);
  }

  bool run() try {
    if (run_epochs() == Outcome::interrupted) {
      consult(Review::Kind::stopped);
      return false;
    }
    restore_best();
    consult(Review::Kind::end);
    return true;
  } catch (const Error& error) {
    // All workers find this at the same step.
    if (error.failure() == Failure::not_finite && restore_best()) salvage();
    throw;
  }

 private:
  enum class Outcome { goes_on, stopped_early, interrupted };

  Outcome run_epochs() {
    const int64_t length = batches_.steps_per_epoch();
    const int64_t epochs = divide_up(last_step_, length);
    const RandomKey random = RandomKey(job_.seed).with("step");
    const auto take_step = [&](Extent extent, const ModelPart::Portions& portions) {
      return model_.train_on(extent, portions, random.with(worker_.step), objective_, optimizer_);
    };
    Position start = job_.position;
    Outcome outcome = consult(Review::Kind::begin) ? Outcome::stopped_early : Outcome::goes_on;
    for (int64_t epoch = std::max<int64_t>(1, divide_up(start.steps, length));
         epoch <= epochs && outcome == Outcome::goes_on; ++epoch, start = {}) {
      Loops::Pass pass{fmt::format("epoch {}/{}", epoch, epochs),
                       batches_,
                       {(epoch - 1) * length, std::min(epoch * length, last_step_)},
                       &objective_,
                       Tally(objective_, start.epoch_totals),
                       take_step,
                       start.epoch_seconds};
      outcome = run_epoch(pass, epoch);
    }
    return outcome;
  }

  bool restore_best() {
    if (!best_ || state_.best.step == 0) return false;
    best_->restore();
    tell(fmt::format("the model has the weights of step {}, where {} was {:.4g}", state_.best.step,
                     score_name_, state_.best.score));
    return true;
  }

  void salvage() {
    optimizer_.clear_state();
    hand_over(worker_, {}, save_result_);
    if (worker_.id == worker_.lead) worker_.ask(Review{.kind = Review::Kind::salvage});
    worker_.gather(worker_.team, {0});  // nobody fails until the model is on the disk
  }

  Outcome run_epoch(Loops::Pass& pass, int64_t epoch) {
    int64_t reviewed = worker_.step;  // validation attends too, but takes no steps
    const Loops::Attend attend = [&](Requests requests) {
      const int64_t every = job_.steps_between_checkpoints;
      if (requests != Requests() || (every > 0 && worker_.step % every == 0)) save(pass);
      if (requests.stop) return false;
      if (std::exchange(reviewed, worker_.step) == worker_.step) return true;
      if (is_replica_check_due(worker_.step)) check_replicas_();
      if (worker_.step == last_step_) save(pass);
      return review_step(pass);
    };
    if (worker_.step > pass.steps.begin) review_step(pass);  // that of a checkpoint
    const int64_t every = job_.steps_between_validations;
    for (int64_t end = std::max(worker_.step, pass.steps.begin + 1); end <= pass.steps.end; ++end) {
      end = every > 0 ? std::min(round_up(end, every), pass.steps.end) : pass.steps.end;
      if (!is_told_to_stop_ && !loops_.run(pass, end, attend) && !is_told_to_stop_)
        return Outcome::interrupted;
      if (const Outcome outcome = review(pass, epoch, attend); outcome != Outcome::goes_on)
        return outcome;
    }
    return Outcome::goes_on;
  }

  // Returns whether to go on.
  bool review_step(Loops::Pass& pass) {
    if (job_.reviews != Reviews::each_step) return true;
    loops_.settle(pass);
    is_told_to_stop_ = consult(Review::Kind::step, pass.tally.scores(), &pass);
    return !is_told_to_stop_;
  }

  void save(Loops::Pass& pass) {
    if (std::exchange(saved_step_, worker_.step) == worker_.step) return;
    loops_.settle(pass);
    check_replicas_();
    save_checkpoint(model_, optimizer_, best_ ? &*best_ : nullptr,
                    {.steps = worker_.step,
                     .epoch_totals = pass.tally.totals(),
                     .epoch_seconds = pass.seconds,
                     .monitor = state_},
                    callbacks_.state());
  }

  Outcome review(Loops::Pass& pass, int64_t epoch, const Loops::Attend& attend) {
    Scores scores = pass.tally.scores();
    if (validation_ != nullptr) {
      const std::optional<Scores> held_out =
          loops_.validate(*validation_, objective_, "validation in " + pass.title, attend);
      if (!held_out) return Outcome::interrupted;
      for (const auto& [name, value] : *held_out) {
        if (name != Objective::kGradientNorm) scores.emplace_back("val_" + name, value);
      }
    }
    if (job_.monitoring.plateau_patience)
      scores.emplace_back("learning_rate", optimizer_.spec().learning_rate);
    if (job_.steps_between_validations > 0) scores.emplace(scores.begin(), "step", worker_.step);
    Verdict verdict{state_};
    if (job_.monitoring.is_on()) {
      const double score =
          std::ranges::find(scores, score_name_, &Scores::value_type::first)->second;
      verdict = judge(job_.monitoring, state_, score, gauge_.is_better_higher, worker_.step);
    }
    if (verdict.stops) save(pass);
    const EpochRecord record{epoch, scores};
    worker_.announce(EpochEnded{record, pass.title, pass.seconds});
    obey(verdict);
    const bool stops = verdict.stops || is_told_to_stop_;
    const bool ends_epoch = stops || worker_.step == pass.steps.end;
    const bool is_told = ends_epoch && consult(Review::Kind::epoch, scores, &pass);
    return stops || is_told ? Outcome::stopped_early : Outcome::goes_on;
  }

  // Returns whether a callback has asked to stop. There is then a checkpoint of `pass`.
  bool consult(Review::Kind kind, const Scores& scores = {}, Loops::Pass* pass = nullptr) {
    const Review review{kind, worker_.step, batches_.steps_per_epoch(), last_step_, 0, scores};
    return callbacks_.consult(review, [&] {
      if (!is_told_to_stop_) tell("stopping early: a callback asked for it");
      if (pass != nullptr) save(*pass);
    });
  }

  void obey(const Verdict& verdict) {
    state_ = verdict.state;
    if (best_ && verdict.is_best) best_->keep();
    if (verdict.stops)
      tell(fmt::format("stopping early: {} has not improved since step {}", score_name_,
                       state_.best.step));
    const double rate = lowered_rate(job_.monitoring, state_, first_rate_);
    if (!verdict.lowers_rate || rate == optimizer_.spec().learning_rate) return;
    optimizer_.set_learning_rate(rate);
    tell(fmt::format("{} is on a plateau, so the learning rate is now {:.3g}", score_name_, rate));
  }

  void tell(const std::string& message) const {
    worker_.announce(Event{"monitor", "", worker_.step, message});
  }

  const Job& job_;
  Loops& loops_;
  ModelPart& model_;
  Worker& worker_;
  const Source* validation_;
  const Objective& objective_;
  Optimizer& optimizer_;
  SaveWeights save_result_;
  std::function<void()> check_replicas_;
  CallbackClient callbacks_;
  Batches batches_;
  int64_t last_step_;
  double first_rate_;
  MonitorState state_;
  int64_t saved_step_;
  std::optional<BestWeights> best_;
  Gauge gauge_;  // that is monitored
  std::string score_name_;
  bool is_told_to_stop_ = false;
};

}  // namespace

bool fit(const Job& job, const Lesson& lesson) {
  return Fitting(job, lesson).run();
}

std::pair<Gauge, std::string> monitored(const Monitoring& monitoring, const Objective& objective,
                                        bool has_validation) {
  const std::string usual = has_validation ? "val_loss" : "loss";
  const std::string wanted = monitoring.score.empty() ? usual : monitoring.score;
  std::vector<std::string> names;
  for (const Gauge& gauge : objective.gauges()) {
    if (names.emplace_back(gauge.name) == wanted ||
        (has_validation && gauge.name != Objective::kGradientNorm &&
         names.emplace_back("val_" + gauge.name) == wanted)) {
      return {gauge, wanted};
    }
  }
  throw bad_input("--monitor: there is no score '{}'", wanted)
      .with_hint("this run has " + list_some(names, 30));
}

}  // namespace abreast
