#include "worker/fitting.h"

#include "base/text.h"
#include "worker/checkpointing.h"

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
        save_weights_(lesson.save),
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
    }
    optimizer_.set_learning_rate(lowered_rate(job.monitoring, state_, first_rate_));
    worker_.journal.set_step(worker_.step = saved_step_);
  }

  bool run() {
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
    if (outcome == Outcome::interrupted) {
      consult(Review::Kind::stopped);
      return false;
    }
    if (best_ && state_.best.step > 0) {
      best_->restore();
      tell(fmt::format("the model has the weights of step {}, where {} was {:.4g}",
                       state_.best.step, score_name_, state_.best.score));
    }
    return true;
  }

 private:
  enum class Outcome { goes_on, stopped_early, interrupted };

  Outcome run_epoch(Loops::Pass& pass, int64_t epoch) {
    int64_t reviewed = worker_.step;  // validation attends too, but takes no steps
    const Loops::Attend attend = [&](Requests requests) {
      const int64_t every = job_.steps_between_checkpoints;
      if (requests != Requests() || (every > 0 && worker_.step % every == 0)) save(pass);
      if (requests.stop) return false;
      if (std::exchange(reviewed, worker_.step) == worker_.step) return true;
      is_told_to_stop_ = consult(Review::Kind::step, &pass);
      return !is_told_to_stop_;
    };
    const int64_t every = job_.steps_between_validations;
    for (int64_t end = std::max(worker_.step, pass.steps.begin + 1); end <= pass.steps.end; ++end) {
      end = every > 0 ? std::min(round_up(end, every), pass.steps.end) : pass.steps.end;
      if (!loops_.run(pass, end, attend) && !is_told_to_stop_) return Outcome::interrupted;
      if (end == last_step_) save(pass);
      if (const Outcome outcome = review(pass, epoch, attend); outcome != Outcome::goes_on)
        return outcome;
    }
    return Outcome::goes_on;
  }

  void save(Loops::Pass& pass) {
    if (std::exchange(saved_step_, worker_.step) == worker_.step) return;
    loops_.settle(pass);
    save_checkpoint(model_, optimizer_, best_ ? &*best_ : nullptr,
                    {.steps = worker_.step,
                     .epoch_totals = pass.tally.totals(),
                     .epoch_seconds = pass.seconds,
                     .monitor = state_});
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
    if (verdict.stops || is_told_to_stop_) save(pass);
    const EpochRecord record{epoch, scores};
    worker_.announce(EpochEnded{record, pass.title, pass.seconds});
    obey(verdict);
    const bool stops = verdict.stops || is_told_to_stop_;
    const bool ends_epoch = stops || worker_.step == pass.steps.end;
    if (!ends_epoch || !consult(Review::Kind::epoch, nullptr, scores))
      return stops ? Outcome::stopped_early : Outcome::goes_on;
    save(pass);
    return Outcome::stopped_early;
  }

  // Asks the supervisor, if the job wants reviews of this kind. Returns whether to stop.
  bool consult(Review::Kind kind, Loops::Pass* pass = nullptr, const Scores& scores = {}) {
    using Kind = Review::Kind;
    const Reviews least = kind == Kind::stopped ? Reviews::when_stopped : Reviews::each_epoch;
    if (job_.reviews < (kind == Kind::step ? Reviews::each_step : least)) return false;
    if (kind == Kind::epoch || kind == Kind::stopped)
      hand_over(worker_, {.is_for_review = true}, save_weights_);
    const double rate = optimizer_.spec().learning_rate;
    Reply reply;
    if (worker_.id == worker_.lead) {
      const Review review{
          kind,       worker_.step, batches_.steps_per_epoch(),
          last_step_, rate,         pass != nullptr ? pass->tally.scores() : scores};
      reply = std::get<Reply>(worker_.ask(review));
    }
    const std::vector<double> told =
        worker_.gather(worker_.team, {reply.stops ? 1.0 : 0.0, reply.learning_rate.value_or(rate)})
            .front();
    if (told[1] != rate && optimizer_.spec().schedule)
      throw bad_input("a callback cannot change a rate that follows a schedule");
    optimizer_.set_learning_rate(told[1]);
    if (told[0] != 0) tell("stopping early: a callback asked for it");
    return told[0] != 0;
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
  SaveWeights save_weights_;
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
