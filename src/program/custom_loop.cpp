#include "program/custom_loop.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "base/text.h"
#include "model/elements.h"
#include "worker/checkpointing.h"
#include "worker/loops.h"
#include "worker/own_feeding.h"
#include "worker/own_state.h"
#include "worker/replica_check.h"

namespace abreast {
namespace {

using Errand = ProgramWorker::Errand;

ModelPart::Portions portions_of(const Portion& batch, Worker& worker) {
  return [&batch, &worker](const Want& want) {
    Portion portion = rows_of(batch, want.positions);
    for_each_tensor(portion, [&](at::Tensor& tensor) { tensor = tensor.to(worker.device); });
    return portion;
  };
}

}  // namespace

CustomLoop::CustomLoop(ProgramWorker& program, Setup setup)
    : program_(program),
      worker_(program.worker()),
      job_(program.job()),
      loss_(std::move(setup.loss)),
      before_saving_(std::move(setup.before_saving)),
      pace_(worker_),
      saved_step_(job_.position.steps) {
  program.begin_training();
  const bool is_free_form = !loss_;
  refuse_unused_options(is_free_form);
  take_batch_size(job_, setup.batch_size);
  origin_ = own_origin(job_, std::move(setup.model));
  keras::Architecture& architecture = origin_->model.architecture;
  apply_overrides(architecture, job_.overrides);
  if (!architecture.graph.sequences.values.empty())
    throw bad_input("a model with a sequence() needs fit(), and not a loop");
  const OwnScore loss{"loss", [this](const Tensors& outputs, const Tensors& labels) {
                        return loss_(outputs, labels);
                      }};
  objective_.emplace(architecture.graph, std::vector<HeadSpec>(), std::vector{loss},
                     setup.example_labels);
  const OwnCode own{.optimizer = setup.optimizer, .learning_rate = setup.learning_rate};
  OptimizerSpec spec =
      keras::Compilation(origin_->archive, {{}}, overrides_for(job_, own)).optimizer_spec();
  spec.own = setup.optimizer;
  spec.run_gradient_hooks = origin_->model.run_gradient_hooks;
  if (spec.own) spec.class_name = "its own optimizer";

  const Subject subject = subject_of(origin_->model, &*objective_, &spec);
  decision_ = is_free_form ? replicate(job_, subject, worker_) : decide(job_, subject, worker_);
  std::vector<std::string>& summary = decision_->message.summary;
  summary.insert(summary.begin(), origin_->notes.begin(), origin_->notes.end());
  summary.insert(summary.begin(),
                 fmt::format("{}: {}", origin_->model.name,
                             format_count(architecture.graph.weight_count(), "weight")));
  for (const std::string& warning : origin_->warnings)
    decision_->message.events.push_back({"warning", "", 0, warning});
  if (!tell_plan(job_, *decision_, worker_)) program.leave();
  program.follow_lead();

  model_.emplace(decision_->graph, decision_->stored.plan, worker_, /*training=*/true);
  if (saved_step_ == 0) origin_->load_weights(*model_);
  // The program may have drawn its weights from a seed of each worker's own.
  model_->agree_on_weights();
  if (origin_->model.adopt) origin_->model.adopt(model_->store());
  optimizer_.emplace(spec, model_->store());
  if (saved_step_ > 0) load_checkpoint(job_.files.checkpoint, *model_, *optimizer_, nullptr);
  optimizer_->set_iterations(job_.position.optimizer_iterations);
  optimizer_->loss_scale = job_.position.loss_scale;
  worker_.journal.set_step(worker_.step = saved_step_);
  rebalancing_.emplace(worker_, model_->plan(), decision_->stored.devices);
  tally_ = Tally(*objective_, job_.position.epoch_totals);
  has_stepped_ = tally_.totals()[1] > 0;
  earlier_seconds_ = job_.position.epoch_seconds;
  epoch_began_ = last_step_ = Pace::now();
  worker_.send(model_->usage());
  program.return_to_program();
}

void CustomLoop::refuse_unused_options(bool is_free_form) const {
  for (const char* name : {"epochs", "steps", "no-shuffle", "loss", "loss-weights", "metrics",
                           "class-weight", "validation-split", "validate-every", "early-stopping",
                           "reduce-on-plateau", "keep-best", "show-gradient-norm"}) {
    if (job_.was_given(name)) throw bad_input("--{} has no effect on a loop of your own", name);
  }
  for (const char* name : {"place", "plan", "micro-batches", "freeze", "schedule", "clipvalue",
                           "clipnorm", "global-clipnorm", "larc", "precision", "half-gradients"}) {
    if (is_free_form && job_.was_given(name))
      throw bad_input("--{} needs the step call, and this loop runs the model itself", name);
  }
}

std::string CustomLoop::stored_rest(const Job& job) {
  const SharedFile& file = job.files.checkpoint;
  return job.position.steps == 0
             ? ""
             : TensorFile::open(file.descriptor, file.name).read_bytes(OwnState::kRest);
}

// Once after a step is enough, and it lets a script give one worker other weights to finish with.
void CustomLoop::compare_replicas() {
  if (std::exchange(compared_step_, worker_.step) != worker_.step)
    check_replicas(*model_, job_, origin_->model);
}

void CustomLoop::save() {
  if (std::exchange(saved_step_, worker_.step) == worker_.step) return;
  tally_.settle();
  check_loss(tally_, worker_);
  worker_.clock.switch_to(Activity::uncounted);
  compare_replicas();
  if (before_saving_) before_saving_();
  save_checkpoint(
      *model_, *optimizer_, nullptr,
      {.steps = worker_.step, .epoch_totals = tally_.totals(), .epoch_seconds = epoch_seconds()});
}

// Every worker gives the same answer.
bool CustomLoop::is_save_due() const {
  const int64_t every = job_.steps_between_checkpoints;
  return requests_ != Requests() || (every > 0 && worker_.step / every > saved_step_ / every);
}

void CustomLoop::save_and_obey_stop() {
  save();
  if (std::exchange(requests_, {}).stop) program_.leave();
}

void CustomLoop::save_if_due() {
  if (!is_save_due()) return;
  program_.roll_call(Errand::step);
  save_and_obey_stop();
  program_.return_to_program();
}

// A checkpoint is taken here, and not as the last step ended, so that it has all that the program
// did after that step.
void CustomLoop::begin_step(double mark, bool may_save) {
  const Requests own = worker_.take_requests();
  for (const auto& asked :
       program_.roll_call(Errand::step, {own.checkpoint ? 1.0 : 0.0, own.stop ? 1.0 : 0.0}, mark)) {
    requests_ = {requests_.checkpoint || asked[0] > 0, requests_.stop || asked[1] > 0};
  }
  compared_step_ = -1;
  if (is_replica_check_due(worker_.step)) compare_replicas();
  if (may_save && is_save_due()) save_and_obey_stop();
  worker_.journal.set_step(++worker_.step);
  worker_.journal.enter(Phase::compute);
  worker_.clock.switch_to(Activity::compute);
}

void CustomLoop::add_loss(const at::Tensor& sums) {
  tally_.add(worker_.step, sums);
  check_loss(tally_, worker_);
  const Requests asked = tally_.take_requests();
  requests_ = {requests_.checkpoint || asked.checkpoint, requests_.stop || asked.stop};
  has_stepped_ = true;
}

void CustomLoop::end_step(int64_t size) {
  model_->count_samples(size);
  rebalancing_->after_step();
  worker_.clock.switch_to(
      Activity::input);  // or whatever else the program does until its next step
  pace_.count_step(size, Pace::seconds_since(std::exchange(last_step_, Pace::now())));
  if (pace_.is_usage_due()) worker_.send(model_->usage());
  if (pace_.is_news_due()) {
    pace_.tell({fmt::format("epoch {}", epoch_), worker_.step - epoch_steps_.begin,
                epoch_steps_.size(), pace_.rate(), epoch_seconds(), tally_.scores()});
  }
  program_.return_to_program();
}

at::Tensor CustomLoop::step(Loss loss, const Portion& batch, bool may_save) {
  const int64_t size = size_of(batch);
  loss_ = std::move(loss);
  begin_step(fingerprint(batch.inputs.front()), may_save);
  const at::Tensor sums = model_->train_on({size}, portions_of(batch, worker_),
                                           RandomKey(job_.seed).with("step").with(worker_.step),
                                           *objective_, *optimizer_);
  add_loss(sums);
  end_step(size);
  return sums[0].div(sums[1].masked_fill(sums[1].eq(0), 1)).to(at::kFloat);
}

Tensors CustomLoop::predict(const Tensors& inputs) {
  const Portion batch{inputs};
  const int64_t size = size_of(batch);
  program_.roll_call(Errand::predict, {}, fingerprint(inputs.front()));
  worker_.clock.switch_to(Activity::uncounted);
  const Graph& graph = model_->graph();
  Tensors outputs;
  for (const ValueId output : graph.outputs)
    outputs.push_back(at::zeros(batched(size, graph.values[output]), model_->store().options()));
  model_->predict_on({size}, portions_of(batch, worker_), [&](const Executor::Part& part) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (part.outputs[i].sizes().slice(1) != outputs[i].sizes().slice(1))
        throw bad_input("predict needs outputs of the shapes that the first step gave");
      outputs[i].narrow(0, part.positions.begin, part.positions.size()).copy_(part.outputs[i]);
    }
  });
  for (size_t i = 0; i < outputs.size(); ++i) {
    model_->peers().all_reduce(outputs[i]).wait();
    outputs[i] = outputs[i].to(type_of(graph, graph.outputs[i]));
  }
  program_.return_to_program();
  return outputs;
}

void CustomLoop::begin_epoch(int64_t epoch, int64_t steps_taken, int64_t steps) {
  epoch_ = epoch;
  epoch_steps_ = {worker_.step - steps_taken, worker_.step - steps_taken + steps};
  epoch_began_ = last_step_ = Pace::now();
}

void CustomLoop::end_epoch() {
  if (!std::exchange(has_stepped_, false)) return;
  tally_.settle();
  check_loss(tally_, worker_);
  worker_.clock.switch_to(Activity::uncounted);
  pace_.end_timeline();
  program_.roll_call(Errand::end_epoch);
  compare_replicas();
  const std::string title = fmt::format("epoch {}", epoch_);
  const EpochRecord record{epoch_, tally_.scores()};
  const int64_t steps = worker_.step - epoch_steps_.begin;
  pace_.tell({title, steps, steps, pace_.rate(), epoch_seconds(), record.scores});
  worker_.announce(EpochEnded{record, title, epoch_seconds()});
  worker_.send(model_->usage());
  tally_ = Tally(*objective_);
  earlier_seconds_ = 0;
  program_.return_to_program();
}

Descriptor CustomLoop::save_result(bool with_checkpoint) {
  end_epoch();
  program_.roll_call(Errand::finish);
  if (with_checkpoint) save();
  return hand_over(worker_, {}, [&](int descriptor) {
    save_model(*model_, origin_->model, nullptr, descriptor);
    return Saved();
  });
}

ProgramWorker::Result CustomLoop::finish() {
  return program_.conclude(save_result(/*with_checkpoint=*/true));
}

void CustomLoop::finish_if_exit_is_clean(bool with_checkpoint) {
  program_.conclude_at_exit(save_result(with_checkpoint));
}

std::vector<ParameterId> unused_parameters(Worker& worker, UsedParameters& used) {
  std::vector<float> flags(used.count);
  for (const ParameterId id : std::exchange(used.ids, {})) flags[id] = 1;
  const at::Tensor sums = at::tensor(flags).to(worker.device);
  worker.connect(worker.team).all_reduce(sums).wait();
  std::vector<ParameterId> unused;
  at::Tensor host;  // which makes the host wait, and so is read only if need be
  for (ParameterId id = 0; id < std::ssize(flags); ++id) {
    if (flags[id] > 0 || !used.store->gradient(id).defined()) continue;
    if (!host.defined()) host = sums.cpu();
    if (host.const_data_ptr<float>()[id] == 0) unused.push_back(id);
  }
  return unused;
}

double fingerprint(const at::Tensor& batch) {
  constexpr int64_t kProbes = 16;
  const at::Tensor rows = batch.detach().reshape({batch.size(0), -1});
  const at::Tensor some =
      rows.slice(1, 0, std::nullopt, divide_up(rows.size(1), kProbes)).contiguous().cpu();
  const std::string_view bytes(static_cast<const char*>(some.const_data_ptr()), some.nbytes());
  return RandomKey(std::hash<std::string_view>()(bytes)).uniform(0);
}

}  // namespace abreast
