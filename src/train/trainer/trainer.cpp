#include "train/trainer/trainer.h"

#include <bit>

#include "base/text.h"
#include "train/trainer/replica_check.h"

namespace abreast::engine {

Trainer::Trainer(const Job& job, Worker& worker, ModelSpec spec, Tensors example_labels)
    : job_(job),
      worker_(worker),
      spec_(std::move(spec)),
      monitor_(job.attempt.position.monitor),
      meter_(worker),
      epoch_seconds_(job.attempt.position.epoch_seconds),
      saved_step_(job.attempt.position.steps) {
  if (job.task == Task::predict) return;
  Architecture& architecture = spec_.architecture;
  if (spec_.user_metrics.empty()) {
    objective_.emplace(architecture.graph, spec_.heads, architecture.penalties);
  } else {
    objective_.emplace(architecture.graph, spec_.heads, spec_.user_metrics,
                       std::move(example_labels), worker.device);
  }
  if (job.model.shows_gradient_norm) objective_->show_gradient_norm();
  metrics_ = MetricAccumulator(*objective_, job.attempt.position.epoch_totals);
  has_metrics_ = metrics_.totals()[1] > 0;  // the count of the loss
}

PlanReport& Trainer::plan(Parallelism parallelism) {
  const auto make = parallelism == Parallelism::any ? choose_plan : data_parallel_plan;
  return plan_.emplace(make(job_, spec_, objective(), worker_)).report;
}

bool Trainer::announce(const std::string& details) {
  std::vector<std::string>& summary = plan_->report.summary;
  summary.insert(summary.begin(), spec_.notes.begin(), spec_.notes.end());
  summary.insert(summary.begin(), job_.files.notes.begin(), job_.files.notes.end());
  const std::string weights = format_count(spec_.architecture.graph.weight_count(), "weight");
  summary.insert(summary.begin(), fmt::format("{}: {}{}", spec_.name, weights, details));
  for (const std::string& warning : spec_.warnings)
    plan_->report.events.push_back({"warning", "", 0, warning});
  return announce_plan(job_, *plan_, worker_);
}

void Trainer::start() {
  model_.emplace(plan_->graph, plan_->stored.plan, worker_, job_.trains());
  runner_.emplace(*model_);
  if (!job_.resumes()) spec_.serializer->load_weights(*model_);
  // Each process of a program has built its own model, perhaps from a seed of its own.
  if (job_.has_user_code || spans_scripts()) model_->agree_on_weights();
  if (spec_.hooks.adopt) spec_.hooks.adopt(model_->store());
  if (const std::vector<int>& blocks = model_->plan().pooling.recomputed_blocks; !blocks.empty())
    spec_.hooks.recompute(blocks);
  if (job_.trains()) {
    optimizer_.emplace(*spec_.optimizer, model_->store());
    if (job_.training.monitoring.keeps_best) best_.emplace(model_->graph(), model_->store());
    job_.resumes() ? resume() : spec_.serializer->load_optimizer(*model_, *optimizer_);
  }
  rebalancing_.emplace(worker_, model_->plan(), plan_->stored.devices);
  worker_.send(model_->usage());
  restart_clock();
}

void Trainer::resume() {
  const SharedFile& file = job_.files.checkpoint;
  const Position& position = job_.attempt.position;
  load_checkpoint(file, *model_, *optimizer_, best_weights());
  optimizer_->set_iterations(position.optimizer_iterations);
  optimizer_->loss_scale = position.loss_scale;
  if (const auto& load = spec_.hooks.objects.load) {
    const std::string objects =
        TensorFile::open(file.descriptor, file.name).read_bytes(kObjectsTensor);
    if (!objects.empty()) load(objects);
  }
  worker_.heartbeat.set_step(worker_.step = position.steps);
}

bool Trainer::spans_scripts() const {
  const std::vector<RankInfo>& ranks = job_.attempt.topology.ranks;
  return job_.training.callback_level != CallbackLevel::none &&
         ranks.back().task != ranks.front().task;
}

void Trainer::begin_epoch(std::string title, Range steps) {
  epoch_title_ = std::move(title);
  epoch_steps_ = steps;
  restart_clock();
}

void Trainer::restart_clock() {
  counted_until_ = timed_until_ = ThroughputMeter::now();
}

void Trainer::record_epoch(int64_t number, const Scores& scores) {
  const EpochRecord record{number, scores};
  worker_.announce(EpochEnded{record, epoch_title_, epoch_seconds_});
}

void Trainer::reset_metrics() {
  metrics_ = MetricAccumulator(*objective_);
  has_metrics_ = false;
  epoch_seconds_ = 0;
}

void Trainer::begin_step() {
  worker_.heartbeat.set_step(++worker_.step);
  worker_.heartbeat.enter(Phase::compute);
  worker_.clock.switch_to(Activity::compute);
  // The steps that are metered grow ever further apart.
  const std::vector<Stage>& stages = model_->plan().stages;
  const auto taken = static_cast<uint64_t>(meter_.steps() + 1);
  if (job_.has_user_code && stages.size() == 1 && stages.front().replicas.size() > 1 &&
      std::has_single_bit(taken) && std::countr_zero(taken) % 3 == 0) {
    work_meter_.emplace(division_);
  }
}

RandomKey Trainer::step_random() const {
  return RandomKey(job_.training.seed).with("step").with(worker_.step);
}

at::Tensor Trainer::train_step(BatchShape shape, const FetchSlice& fetch) {
  at::Tensor sums = runner_->train(shape, fetch, step_random(), *objective_, *optimizer_);
  add_metrics(sums);
  return sums;
}

void Trainer::add_metrics(const at::Tensor& sums) {
  metrics_.add(worker_.step, sums);
  has_metrics_ = true;
  check_loss();
}

bool Trainer::end_step(int64_t size) {
  if (work_meter_) {
    work_meter_.reset();
    ++division_.steps;
    worker_.announce(division_);
  }
  // The first step pays for all that is set up lazily, which must not spill into the second's time.
  if (meter_.steps() == 0) sync_metrics();
  add_requests(metrics_.take_requests());
  model_->count_samples(size);
  const bool has_rebalanced = rebalancing_->after_step();
  epoch_seconds_ += ThroughputMeter::lap(counted_until_);
  return has_rebalanced;
}

void Trainer::report_step(int64_t size, bool is_last) {
  meter_.count_step(size, ThroughputMeter::lap(timed_until_));
  if (meter_.is_usage_due()) worker_.send(model_->usage());
  if (meter_.is_progress_due() || is_last) report_progress();
}

void Trainer::report_progress(bool ends_epoch) {
  const int64_t taken = worker_.step - epoch_steps_.begin;
  meter_.report({epoch_title_, taken, ends_epoch ? taken : epoch_steps_.size(), meter_.rate(),
                 epoch_seconds_, metrics_.scores()});
}

void Trainer::check_loss() {
  if (!metrics_.bad_step()) return;
  worker_.step = *metrics_.bad_step();
  throw Error(Failure::not_finite, "the loss is not finite at step {}", worker_.step)
      .with_hint("look for NaN or infinity in the data, or train with a lower --learning-rate");
}

void Trainer::sync_metrics() {
  metrics_.sync();
  check_loss();
}

void Trainer::pause() {
  sync_metrics();
  worker_.clock.switch_to(Activity::uncounted);
}

void Trainer::add_requests(Requests requests) {
  requests_ = {requests_.checkpoint || requests.checkpoint, requests_.stop || requests.stop};
}

bool Trainer::is_checkpoint_due() const {
  const int64_t every = job_.recovery.checkpoint_steps;
  return requests_ != Requests() || (every > 0 && worker_.step / every > saved_step_ / every);
}

bool Trainer::serve_requests() {
  if (is_checkpoint_due()) save_checkpoint();
  return !std::exchange(requests_, {}).stop;
}

void Trainer::save_checkpoint() {
  if (std::exchange(saved_step_, worker_.step) == worker_.step) return;
  pause();
  check_replicas();
  const Position position{.steps = worker_.step,
                          .epoch_totals = metrics_.totals(),
                          .epoch_seconds = epoch_seconds_,
                          .monitor = monitor_};
  engine::save_checkpoint(*model_, *optimizer_, best_weights(), position,
                          checkpoint_hook_ ? checkpoint_hook_() : ByteTensors());
}

Descriptor Trainer::save_result() {
  return save_to_supervisor(worker_, {}, [&](int descriptor) {
    return spec_.serializer->save(*model_, *optimizer_, descriptor);
  });
}

void Trainer::check_replicas() {
  if (std::exchange(checked_step_, worker_.step) != worker_.step)
    engine::check_replicas(*model_, job_.attempt.topology, spec_.hooks.settings);
}

}  // namespace abreast::engine
