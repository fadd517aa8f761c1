#include "worker/loops.h"

#include "worker/predictions.h"

namespace abreast {
namespace {

bool always_go_on(Requests /*requests*/) {
  return true;
}

}  // namespace

Loops::Loops(ModelPart& model, std::vector<std::string> names)
    : model_(model),
      worker_(model.worker()),
      rebalancing_(worker_, model.plan(), std::move(names)),
      pace_(worker_) {
  worker_.send(model_.usage());
}

void check_loss(const Tally& tally, Worker& worker) {
  if (!tally.bad_step()) return;
  worker.step = *tally.bad_step();
  throw Error(Failure::not_finite, "the loss is not finite at step {}", worker.step)
      .with_hint("look for NaN or infinity in the data, or train with a lower --learning-rate");
}

void Loops::settle(Pass& pass) {
  pass.tally.settle();
  check_loss(pass.tally, worker_);
  worker_.clock.switch_to(Activity::uncounted);
}

bool Loops::run(Pass& pass, int64_t end, const Attend& attend) {
  const double seconds_before = pass.seconds;
  const Pace::Time start = Pace::now();
  Pace::Time last = start;
  std::unique_ptr<Loader> loader;
  const auto wait_for = [&](const auto& input) {
    worker_.journal.enter(Phase::input);
    return worker_.clock.during(Activity::input, input);
  };
  const auto next_portion = [&](const Want& want) {
    return wait_for([&] { return loader->next(worker_.step - 1, want); });
  };

  bool goes_on = true;
  while (goes_on && worker_.step < end) {
    worker_.clock.switch_to(Activity::compute);
    if (!loader) {
      loader = model_.load(pass.batches, {worker_.step, end}, pass.trained);
    }
    worker_.journal.set_step(++worker_.step);
    const Extent extent = wait_for([&] { return pass.batches.extent_of(worker_.step - 1); });
    const int64_t size = extent.samples;
    if (const at::Tensor sums = pass.take_step(extent, next_portion); sums.defined()) {
      pass.tally.add(worker_.step, sums);
    }
    const bool is_last = worker_.step == end;
    if (pace_.steps() == 0 || is_last) pass.tally.settle();
    check_loss(pass.tally, worker_);
    model_.count_samples(size);
    if (rebalancing_.after_step()) loader.reset();  // it has gathered for the old shares
    pass.seconds = seconds_before + Pace::seconds_since(start);
    goes_on = attend(pass.tally.take_requests());

    pace_.count_step(size, Pace::seconds_since(std::exchange(last, Pace::now())));
    if (pace_.is_usage_due()) worker_.send(model_.usage());
    if (pace_.is_news_due() || is_last || !goes_on) {
      pace_.tell({pass.title, worker_.step - pass.steps.begin, pass.steps.size(), pace_.rate(),
                  pass.seconds, pass.tally.scores()});
    }
  }
  worker_.clock.switch_to(Activity::uncounted);
  pace_.end_timeline();
  worker_.send(model_.usage());
  return goes_on;
}

std::optional<Scores> Loops::validate(const Source& data, const Objective& objective,
                                      const std::string& title, const Attend& attend) {
  const int64_t batch_size = model_.plan().batch_size;
  Batches batches(data, batch_size, 0, /*shuffles=*/false);
  const int64_t steps = batches.steps_per_epoch();
  const auto loader = model_.load(batches, {0, steps}, /*trained=*/nullptr);
  int64_t done = 0;
  const auto next_portion = [&](const Want& want) {
    worker_.journal.enter(Phase::input);
    return loader->next(done - 1, want);
  };
  Tally tally(objective);
  const Pace::Time start = Pace::now();
  while (++done <= steps) {
    tally.add(done, model_.test_on(batches.extent_of(done - 1), next_portion, objective));
    if (done == steps) tally.settle();
    if (!attend(tally.take_requests())) return std::nullopt;
    if (!pace_.is_news_due()) continue;
    const double seconds = Pace::seconds_since(start);
    const double own_rate = static_cast<double>(done * batch_size) / seconds;
    pace_.tell({title, done, steps, own_rate, seconds, tally.scores()});
  }
  if (tally.bad_step()) {
    worker_.announce(Event{.kind = "warning",
                           .step = worker_.step,
                           .message = "the validation loss is not finite; look for NaN or infinity "
                                      "in the validation data"});
  }
  return tally.scores();
}

void Loops::evaluate(const Source& data, const Objective& objective) {
  Batches batches(data, model_.plan().batch_size, 0, /*shuffles=*/false);
  const auto take_step = [&](Extent extent, const ModelPart::Portions& portions) {
    return model_.test_on(extent, portions, objective);
  };
  Pass pass{"evaluate",          batches,          {0, batches.steps_per_epoch()},
            /*trained=*/nullptr, Tally(objective), take_step};
  run(pass, pass.steps.end, always_go_on);
  const EpochRecord record{1, pass.tally.scores()};
  worker_.announce(EpochEnded{record, pass.title, pass.seconds});
}

void Loops::pass_through(const Source& data,
                         const std::function<void(Extent, const ModelPart::Portions&)>& step) {
  const auto take_step = [&](Extent extent, const ModelPart::Portions& portions) {
    step(extent, portions);
    return at::Tensor();
  };
  Batches batches(data, model_.plan().batch_size, 0, /*shuffles=*/false);
  Pass pass{"predict",           batches, {0, batches.steps_per_epoch()},
            /*trained=*/nullptr, Tally(), take_step};
  run(pass, pass.steps.end, always_go_on);
}

void Loops::predict(const Source& data, int64_t samples, const SharedFile& output) {
  Predictions predictions(model_, output, samples);
  pass_through(data, [&](Extent extent, const ModelPart::Portions& portions) {
    model_.predict_on(extent, portions, [&](const Executor::Part& part) { predictions.add(part); });
    predictions.end_batch(extent.samples);
  });
  predictions.finish();
}

void Loops::show(const Source& data) {
  pass_through(data, [&](Extent extent, const ModelPart::Portions& portions) {
    model_.predict_on(extent, portions, [](const Executor::Part&) {});
  });
}

}  // namespace abreast
