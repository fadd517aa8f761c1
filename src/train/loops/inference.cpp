#include "train/loops/inference.h"

#include "train/loops/predictions.h"
#include "train/loops/step_loop.h"

namespace abreast::engine {
namespace {

Batches in_order(Trainer& trainer, const Source& data) {
  return {data, trainer.model().plan().batch_size, /*seed=*/0, /*shuffles=*/false};
}

void run_once(Trainer& trainer, const Source& data, const char* title,
              const std::function<void(BatchShape, const FetchSlice&)>& take_step) {
  Batches batches = in_order(trainer, data);
  trainer.begin_epoch(title, {0, batches.steps_per_epoch()});
  run_steps(trainer, batches, batches.steps_per_epoch(), take_step);
}

void swap_averages_if_asked(Trainer& trainer) {
  if (!trainer.job().training.validates_averages) return;
  if (LiveState* live = trainer.live_state()) live->forget();
  trainer.optimizer().swap_averages();
  trainer.model().executor().gather_shards();
}

}  // namespace

std::optional<Scores> validate(Trainer& trainer, const Source& data) {
  Worker& worker = trainer.worker();
  Batches batches = in_order(trainer, data);
  const int64_t steps = std::min(batches.steps_per_epoch(),
                                 trainer.job().training.validation_steps.value_or(INT64_MAX));
  const auto loader = make_loader(trainer.model(), batches, {0, steps}, /*trained=*/nullptr);
  int64_t done = 0;
  const FetchSlice fetch = [&](const SliceRequest& slice) {
    worker.heartbeat.enter(Phase::input);
    return loader->next(done - 1, slice);
  };
  MetricAccumulator metrics(*trainer.objective());
  const ThroughputMeter::Time start = ThroughputMeter::now();
  swap_averages_if_asked(trainer);
  while (++done <= steps) {
    metrics.add(done, trainer.runner().evaluate(batches.shape_of(done - 1), fetch,
                                                *trainer.objective(), metrics.states()));
    if (done == steps) metrics.sync();
    trainer.add_requests(metrics.take_requests());
    if (trainer.is_checkpoint_due()) {
      swap_averages_if_asked(trainer);
      if (!trainer.serve_requests()) return std::nullopt;
      swap_averages_if_asked(trainer);
    }
    if (!trainer.meter().is_progress_due()) continue;
    const double seconds = ThroughputMeter::seconds_since(start);
    const double rate = static_cast<double>(done * trainer.model().plan().batch_size) / seconds;
    trainer.meter().report(
        {"validation in " + trainer.epoch_title(), done, steps, rate, seconds, metrics.scores()});
  }
  swap_averages_if_asked(trainer);
  if (metrics.bad_step()) {
    worker.announce(Event{.kind = "warning",
                          .step = worker.step,
                          .message = "the validation loss is not finite; look for NaN or infinity "
                                     "in the validation data"});
  }
  return metrics.scores();
}

void evaluate(Trainer& trainer, const Source& data) {
  run_once(trainer, data, "evaluate",
           [&](BatchShape shape, const FetchSlice& fetch) { trainer.evaluate_step(shape, fetch); });
  trainer.record_epoch(1, trainer.metrics().scores());
}

void predict_to_file(Trainer& trainer, const Source& data, int64_t samples) {
  Predictions predictions(trainer.model(), trainer.job().files.predictions, samples);
  run_once(trainer, data, "predict", [&](BatchShape shape, const FetchSlice& fetch) {
    trainer.runner().predict(shape, fetch,
                             [&](const Executor::Part& part) { predictions.add(part); });
    predictions.end_batch(shape.samples);
  });
  predictions.finish();
}

void predict_to_hooks(Trainer& trainer, const Source& data) {
  run_once(trainer, data, "predict", [&](BatchShape shape, const FetchSlice& fetch) {
    trainer.runner().predict(shape, fetch, [](const Executor::Part&) {});
  });
}

}  // namespace abreast::engine
