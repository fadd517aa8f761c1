#include "train/loops/step_loop.h"

namespace abreast::engine {

std::unique_ptr<Loader> make_loader(ModelPart& model, Batches& batches, Range steps,
                                    const Objective* trained) {
  const auto slices = [&](int64_t size) {
    return model.executor().slices(size, trained != nullptr);
  };
  return std::make_unique<Loader>(batches, steps, slices, model.worker().device, trained);
}

bool run_steps(Trainer& trainer, Batches& batches, int64_t end,
               const std::function<void(BatchShape, const FetchSlice&)>& take_step,
               const std::function<bool()>& after_step) {
  Worker& worker = trainer.worker();
  const Objective* trained = trainer.job().trains() ? trainer.objective() : nullptr;
  std::unique_ptr<Loader> loader;
  const auto wait_for = [&](const auto& input) {
    worker.heartbeat.enter(Phase::input);
    return worker.clock.during(Activity::input, input);
  };
  const FetchSlice fetch = [&](const SliceRequest& slice) {
    return wait_for([&] { return loader->next(worker.step - 1, slice); });
  };

  trainer.restart_clock();
  bool goes_on = true;
  while (goes_on && worker.step < end) {
    // Only a loader's last batch may be short.
    if (!loader || worker.step % batches.steps_per_epoch() == 0) {
      loader.reset();
      const int64_t last = std::min(end, round_up(worker.step + 1, batches.steps_per_epoch()));
      loader = make_loader(trainer.model(), batches, {worker.step, last}, trained);
    }
    trainer.begin_step();
    const BatchShape shape = wait_for([&] { return batches.shape_of(worker.step - 1); });
    take_step(shape, fetch);
    const bool is_last = worker.step == end;
    if (is_last) trainer.sync_metrics();
    if (trainer.end_step(shape.samples)) loader.reset();  // it has gathered for the old shares
    goes_on = !after_step || after_step();
    trainer.report_step(shape.samples, /*is_last=*/is_last || !goes_on);
  }
  worker.clock.switch_to(Activity::uncounted);
  worker.clock.catch_up();
  trainer.meter().end_timeline();
  worker.send(trainer.model().usage());
  return goes_on;
}

}  // namespace abreast::engine
