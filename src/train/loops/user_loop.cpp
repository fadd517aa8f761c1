#include "train/loops/user_loop.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "runtime/executor/elements.h"
#include "runtime/sharding/pool.h"
#include "train/checkpoint/user_optimizer_state.h"
#include "train/trainer/replica_check.h"

namespace abreast::engine {
namespace {

FetchSlice slices_of(const Batch& batch, c10::Device device) {
  return [&batch, device](const SliceRequest& slice) {
    Batch rows = rows_of(batch, slice.positions);
    for_each_tensor(rows, [&](at::Tensor& tensor) { tensor = upload(tensor, device); });
    return rows;
  };
}

// A batch that is larger than the planned one is cut into micro-batches. If the plan has made no
// provision for those, and they would change the result, this keeps it in one piece.
class WholeBatchScope {
 public:
  WholeBatchScope(ModelPart& model, int64_t size, bool training)
      : plan_(model.plan()), planned_(plan_.micro_batch_size) {
    const bool must_be_whole =
        training ? plan_.pooling.shards() || needs_whole_batch(model.graph(), plan_.batch_norm)
                 : model.graph().mixes_samples();
    if (must_be_whole && plan_.micro_batches() == 1)
      plan_.micro_batch_size = std::max(size, planned_);
  }
  WholeBatchScope(const WholeBatchScope&) = delete;
  WholeBatchScope& operator=(const WholeBatchScope&) = delete;
  ~WholeBatchScope() { plan_.micro_batch_size = planned_; }

 private:
  Plan& plan_;
  int64_t planned_;
};

void refuse_unused_options(const Job& job, bool runs_model_itself) {
  for (const char* name : {"epochs", "steps", "no-shuffle", "loss", "loss-weights", "metrics",
                           "class-weight", "validation-split", "validate-every", "early-stopping",
                           "reduce-on-plateau", "keep-best", "initial-epoch", "validation-freq",
                           "steps-per-epoch", "validation-steps", "show-gradient-norm"}) {
    if (job.was_given(name)) throw bad_input("--{} has no effect on a loop of your own", name);
  }
  for (const char* name : {"place", "plan", "micro-batches", "freeze", "schedule", "clipvalue",
                           "clipnorm", "global-clipnorm", "larc", "precision", "half-gradients"}) {
    if (runs_model_itself && job.was_given(name))
      throw bad_input("--{} needs the step call, and this loop runs the model itself", name);
  }
}

}  // namespace

UserLoop::UserLoop(ProgramWorker& program, Setup setup)
    : program_(program),
      worker_(program.worker()),
      job_(program.job()),
      loss_(std::move(setup.loss)) {
  if (!job_.trains()) throw bad_input("a loop does not go with this command's kind of work");
  program.begin_training();
  refuse_unused_options(job_, /*runs_model_itself=*/!loss_);
  job_.settle_batch_size(setup.batch_size);
  const UserMetric loss{
      "loss",
      [this](const Tensors& outputs, const Tensors& labels) { return loss_(outputs, labels); },
      setup.takes_plain_tensors};
  ModelSpec spec = setup.make_model(job_, loss);
  spec.batches_may_grow = static_cast<bool>(loss_);
  spec.can_rewind = static_cast<bool>(setup.rewinder.record);
  spec.hooks.objects.rewinder = std::move(setup.rewinder);
  if (!spec.architecture.graph.sequences.values.empty())
    throw bad_input("a model with a sequence() needs fit(), and not a loop");

  trainer_.emplace(job_, worker_, std::move(spec), setup.example_labels);
  trainer_->plan(loss_ ? Trainer::Parallelism::any : Trainer::Parallelism::data_only);
  if (!trainer_->announce()) program.leave();
  program.follow_leader();
  trainer_->start();
  if (sharding::Pool* pool = trainer_->model().store().pool())
    pool->check_collective = program.checker(SyncPoint::weights);
  trainer_->on_checkpoint([before_saving = std::move(setup.before_saving)] {
    if (before_saving) before_saving();
    return ByteTensors();
  });
  program.return_to_program();
}

std::string UserLoop::stored_rest(const Job& job) {
  const SharedFile& file = job.files.checkpoint;
  return job.resumes()
             ? TensorFile::open(file.descriptor, file.name).read_bytes(UserOptimizerState::kRest)
             : "";
}

void UserLoop::save_if_due() {
  if (!trainer_->is_checkpoint_due()) return;
  program_.desync_check(SyncPoint::step);
  if (!trainer_->serve_requests()) program_.leave();
  program_.return_to_program();
}

// A checkpoint is taken here, and not as the last step ended, so that it has all that the program
// did after that step.
void UserLoop::begin_step(double fingerprint, bool may_save) {
  const Requests mine = worker_.take_requests();
  for (const auto& theirs : program_.desync_check(
           SyncPoint::step, {mine.checkpoint ? 1.0 : 0.0, mine.stop ? 1.0 : 0.0}, fingerprint)) {
    trainer_->add_requests({.checkpoint = theirs[0] > 0, .stop = theirs[1] > 0});
  }
  trainer_->forget_replica_check();
  if (is_replica_check_due(worker_.step)) trainer_->check_replicas();
  if (may_save && !trainer_->serve_requests()) program_.leave();
  trainer_->begin_step();
}

void UserLoop::end_step(int64_t size, bool marks) {
  trainer_->end_step(size, marks);
  // Whatever the program does until its next step counts as input.
  worker_.clock.switch_to(Activity::input);
  trainer_->report_step(size);
  program_.return_to_program();
}

at::Tensor UserLoop::step(Loss loss, const Batch& batch, bool may_save) {
  const int64_t size = size_of(batch);
  loss_ = std::move(loss);
  begin_step(fingerprint(batch.inputs.front(), worker_.step), may_save);
  const at::Tensor sums = [&] {
    const WholeBatchScope scope(trainer_->model(), size, /*training=*/true);
    return trainer_->train_step({size}, slices_of(batch, worker_.device));
  }();
  end_step(size, /*marks=*/false);  // the program has more to do with this batch
  return sums[0].div(sums[1].masked_fill(sums[1].eq(0), 1)).to(at::kFloat);
}

Tensors UserLoop::predict(const Tensors& inputs) {
  const Batch batch{inputs};
  const int64_t size = size_of(batch);
  program_.desync_check(SyncPoint::predict, {}, fingerprint(inputs.front()));
  worker_.clock.switch_to(Activity::uncounted);
  const WholeBatchScope scope(trainer_->model(), size, /*training=*/false);
  const ModelPart& model = trainer_->model();
  const Graph& graph = model.graph();
  Tensors outputs;
  for (const ValueId output : graph.outputs) {
    const at::ScalarType wide = c10::promoteTypes(type_of(graph, output), at::kFloat);
    outputs.push_back(
        at::zeros(batched(size, graph.values[output]), model.store().options().dtype(wide)));
  }
  trainer_->runner().predict(
      {size}, slices_of(batch, worker_.device), [&](const Executor::Part& part) {
        for (size_t i = 0; i < outputs.size(); ++i) {
          if (part.outputs[i].sizes().slice(1) != outputs[i].sizes().slice(1))
            throw bad_input("predict needs outputs of the shapes that the first step gave");
          outputs[i].narrow(0, part.positions.begin, part.positions.size()).copy_(part.outputs[i]);
        }
      });
  for (size_t i = 0; i < outputs.size(); ++i) {
    model.peers().all_reduce(outputs[i]).wait();
    outputs[i] = outputs[i].to(type_of(graph, graph.outputs[i]));
  }
  program_.return_to_program();
  return outputs;
}

void UserLoop::begin_epoch(int64_t epoch, int64_t steps_taken, int64_t steps) {
  epoch_ = epoch;
  const int64_t first = worker_.step - steps_taken;
  trainer_->begin_epoch(fmt::format("epoch {}", epoch), {first, first + steps});
}

void UserLoop::end_epoch() {
  if (!trainer_->has_metrics()) return;
  trainer_->pause();
  trainer_->meter().end_timeline();
  program_.desync_check(SyncPoint::end_epoch);
  trainer_->check_replicas();
  trainer_->report_progress(/*ends_epoch=*/true);
  trainer_->record_epoch(epoch_, trainer_->metrics().scores());
  worker_.send(trainer_->model().usage());
  trainer_->reset_metrics();
  program_.return_to_program();
}

// The replicas are not compared again, so a script may give one worker other weights to finish
// with.
Descriptor UserLoop::save_result(bool with_checkpoint) {
  end_epoch();
  program_.desync_check(SyncPoint::finish);
  if (with_checkpoint) trainer_->save_checkpoint();
  return trainer_->save_result();
}

ProgramWorker::Result UserLoop::finish() {
  Descriptor weights = save_result(/*with_checkpoint=*/true);
  if (sharding::Pool* pool = trainer_->model().store().pool())
    pool->has_ended = worker_.active.size() > 1;
  return program_.conclude(std::move(weights));
}

void UserLoop::finish_if_exit_is_clean(bool with_checkpoint) {
  program_.conclude_at_exit(save_result(with_checkpoint));
}

std::vector<ParameterId> unused_parameters(Worker& worker, UsedParameters& used) {
  std::vector<float> flags(used.count);
  for (const ParameterId id : std::exchange(used.ids, {})) flags[id] = 1;
  const at::Tensor sums = at::tensor(flags);
  worker.connect_hosts(worker.active).all_reduce(sums).wait();
  std::vector<ParameterId> unused;
  for (ParameterId id = 0; id < std::ssize(flags); ++id) {
    if (used.store->gradient(id).defined() && sums.const_data_ptr<float>()[id] == 0)
      unused.push_back(id);
  }
  return unused;
}

double fingerprint(const at::Tensor& batch, int64_t step) {
  constexpr int64_t kProbes = 16;
  if (!batch.is_cpu() && step > 0 && !is_replica_check_due(step)) return NAN;
  const at::Tensor rows = batch.detach().reshape({batch.size(0), -1});
  const at::Tensor some =
      rows.slice(1, 0, std::nullopt, divide_up(rows.size(1), kProbes)).contiguous().cpu();
  const std::string_view bytes(static_cast<const char*>(some.const_data_ptr()), some.nbytes());
  return RandomKey(std::hash<std::string_view>()(bytes)).uniform(0);
}

}  // namespace abreast::engine
