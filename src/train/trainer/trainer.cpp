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
  if (spec_.own_step) {
    objective_.emplace(spec_.reported, std::move(example_labels));
  } else if (spec_.user_metrics.empty()) {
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
  if (job_.trains()) {
    plan_->report.redundancy = redundancy();
    plan_->report.state_bytes = state_bytes();
  }
  return announce_plan(job_, *plan_, worker_);
}

// Callbacks that run at each step would have to send their state to the workers as often.
PlanReport::Redundancy Trainer::redundancy() const {
  using enum PlanReport::Redundancy;
  const Plan& plan = plan_->stored.plan;
  if (plan.devices().size() == 1) return none;
  if (plan.stages.size() > 1 || plan.shard_optimizer || plan.pooling.shards()) return divided;
  return spec_.can_rewind && job_.training.callback_level != CallbackLevel::each_step ? replicated
                                                                                      : none;
}

int64_t Trainer::state_bytes() const {
  int64_t bytes = 0;
  for (const Parameter& parameter : plan_->graph.parameters) {
    const bool learns = parameter.role == Parameter::Role::trainable;
    const int copies = (job_.training.monitoring.keeps_best ? 2 : 1) +
                       (learns ? spec_.optimizer->state_copies() : 0);
    if (!parameter.part) bytes += copies * parameter.bytes();
  }
  return bytes;
}

void Trainer::start() {
  model_.emplace(plan_->graph, plan_->stored.plan, worker_, job_.trains());
  runner_.emplace(*model_, spec_.own_step);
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
  if (plan_->report.redundancy == PlanReport::Redundancy::replicated) {
    live_state_.emplace(*model_, *optimizer_, best_weights(), spec_.hooks.objects,
                        job_.has_user_code);
    mark_.state_bytes = plan_->report.state_bytes;
    if (job_.attempt.committed.value_or(plan_->report.committed).has_local_statistics)
      mark_.micro_batch_size = model_->plan().micro_batch_size;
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
  const EpochEnded ended{{number, scores}, epoch_title_, epoch_seconds_};
  worker_.announce(ended);
  if (live_state_) live_state_->add_epoch(ended);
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
  const auto commit = [&](const at::Tensor& sums) {
    metrics_.add(worker_.step, sums);
    commit_step();
  };
  at::Tensor sums = runner_->train(shape, fetch, step_random(), *objective_, *optimizer_,
                                   metrics_.states(), commit);
  has_metrics_ = true;
  check_loss();
  return sums;
}

// An update that a GPU has queued behind a collective would run even if that were aborted.
void Trainer::wait_for_collectives() {
  if (worker_.device.is_cpu()) return;
  if (!model_->peers().is_idle() || !metrics_.has_all_arrived())
    record_event(worker_.device).synchronize();
  model_->peers().confirm();
  metrics_.sync();
}

void Trainer::commit_step() {
  if (!live_state_) return;
  wait_for_collectives();
  live_state_->before_update();
}

Position Trainer::position() const {
  return {worker_.step, optimizer_->iterations(), metrics_.totals(), epoch_seconds_,
          monitor_,     optimizer_->loss_scale};
}

void Trainer::mark_step() {
  if (!live_state_) return;
  // A program may have begun collectives of its own since the update.
  if (worker_.heartbeat.phase_info().phase == Phase::user_code) wait_for_collectives();
  mark_.position = position();
  mark_.samples = model_->samples();
  const double rate = meter_.rate();
  live_state_->mark(mark_, rate > 0 ? static_cast<double>(model_->plan().batch_size) / rate : 0);
}

void Trainer::evaluate_step(BatchShape shape, const FetchSlice& fetch) {
  metrics_.add(worker_.step, runner_->evaluate(shape, fetch, *objective_, metrics_.states()));
  has_metrics_ = true;
  check_loss();
}

void Trainer::add_loss(const at::Tensor& value, const at::Tensor& count, int64_t samples) {
  metrics_.add_loss(worker_.step, value, count, samples);
  has_metrics_ = true;
}

void Trainer::check_skipped_losses() {
  if (metrics_.take_bad_loss()) check_finite(*model_);
}

bool Trainer::end_step(int64_t size, bool marks) {
  if (work_meter_) {
    work_meter_.reset();
    ++division_.steps;
    worker_.announce(division_);
  }
  // The first step pays for all that is set up lazily, which must not spill into the second's time.
  if (meter_.steps() == 0) sync_metrics();
  add_requests(metrics_.take_requests());
  model_->count_samples(size);
  epoch_seconds_ += ThroughputMeter::lap(counted_until_);
  if (marks) mark_step();
  return rebalancing_->after_step();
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
  model_->peers().confirm();
  check_loss();
}

void Trainer::pause() {
  sync_metrics();
  worker_.clock.switch_to(Activity::uncounted);
  worker_.clock.catch_up();
}

void Trainer::add_requests(Requests requests) {
  requests_ = {requests_.checkpoint || requests.checkpoint, requests_.stop || requests.stop};
}

bool Trainer::is_counted_checkpoint_due() const {
  const int64_t every = job_.recovery.checkpoint_steps;
  return every > 0 && worker_.step / every > saved_step_ / every;
}

bool Trainer::is_checkpoint_due() const {
  return requests_ != Requests() || is_counted_checkpoint_due();
}

bool Trainer::serve_requests() {
  if (requests_.stop || is_counted_checkpoint_due()) {
    save_checkpoint();
  } else if (requests_.checkpoint && worker_.step != saved_step_) {
    write_checkpoint(/*is_optional=*/true);
  }
  return !std::exchange(requests_, {}).stop;
}

void Trainer::save_checkpoint() {
  if (std::exchange(saved_step_, worker_.step) != worker_.step)
    write_checkpoint(/*is_optional=*/false);
}

void Trainer::write_checkpoint(bool is_optional) {
  pause();
  const ThroughputMeter::Time start = ThroughputMeter::now();
  check_replicas();
  const ByteTensors others = checkpoint_hook_ ? checkpoint_hook_() : ByteTensors();
  check_finite(*model_);  // the last update comes after the last loss, which cannot vouch for it
  engine::save_checkpoint(*model_, *optimizer_, best_weights(),
                          {.checkpoint = position(),
                           .is_optional = is_optional,
                           .spent_seconds = ThroughputMeter::seconds_since(start)},
                          others);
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
