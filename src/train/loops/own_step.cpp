#include "train/loops/own_step.h"

#include <ATen/ops/tensor.h>

#include "runtime/executor/sharing.h"
#include "runtime/sharding/sharded_tensor.h"
#include "train/loops/gradient_reducer.h"

namespace abreast::engine {
namespace {

class StepTaker {
 public:
  StepTaker(StepCode code, ProgramWorker& program) : code_(std::move(code)), program_(program) {}

  at::Tensor take(ModelPart& model, Step step, const FetchRows& fetch) {
    if (step.batch_size > model.plan().batch_size) {
      throw bad_input("a batch has {} samples, and the first had only {}", step.batch_size,
                      model.plan().batch_size);
    }
    const std::vector<int64_t> shares = share_sizes(model.plan().stages.front(), step.batch_size);
    const Tensors batch = whole_batch(model, step, fetch, shares);
    if (!reducer_) reducer_.emplace(model, code_.tensors(), program_.ranks(), [] {});
    reducer_->prepare();

    std::vector<double> sums;
    model.worker().heartbeat.enter(Phase::compute, "the model's own step");
    {
      const UserCodeScope scope(step, RandomKey(0).with("own step"), model.worker().device);
      const bool is_first = std::ranges::all_of(step.states, [](double sum) { return sum == 0; });
      for (const std::optional<double> score : code_.run(batch, step.training, is_first))
        sums.insert(sums.end(), {score.value_or(0), score ? 1.0 : 0.0});
    }
    const int rank = model.peers().rank();
    model.executor().average_statistics(static_cast<double>(shares[rank]) /
                                        static_cast<double>(step.batch_size));
    if (rank > 0) std::ranges::fill(sums, 0);
    return at::tensor(sums, model.store().options().dtype(at::kDouble));
  }

 private:
  // It also tells the step how the batch is shared.
  Tensors whole_batch(ModelPart& model, Step& step, const FetchRows& fetch,
                      const std::vector<int64_t>& shares) const {
    Tensors batch;
    for (const SliceRequest& slice : model.executor().slices(step.batch_size, step.training))
      batch = fetch(slice);
    if (shares.size() == 1) return batch;
    if (std::ranges::min(shares) == 0) {
      const auto source = static_cast<int>(std::ranges::max_element(shares) - shares.begin());
      batch =
          with_known_shapes(batch, model.peers(), source, !batch.empty(), model.worker().device);
    }
    step.sharing = std::make_shared<const Sharing>(Sharing{program_.partition(shares)});
    for (at::Tensor& rows : batch) rows = sharding::from_local(rows, {step.sharing->partition});
    return batch;
  }

  StepCode code_;
  ProgramWorker& program_;
  std::optional<GradientReducer> reducer_;
};

}  // namespace

void give_own_step(ModelSpec& spec, StepCode code, ProgramWorker& program) {
  for (const char* name : {"optimizer",
                           "learning-rate",
                           "schedule",
                           "clipvalue",
                           "clipnorm",
                           "global-clipnorm",
                           "larc",
                           "loss",
                           "loss-weights",
                           "metrics",
                           "class-weight",
                           "show-gradient-norm",
                           "freeze",
                           "precision",
                           "half-gradients",
                           "place",
                           "plan",
                           "micro-batches",
                           "reduce-on-plateau",
                           "validate-every"}) {
    if (program.job().was_given(name))
      throw bad_input("--{} has no effect on {}, which takes its own steps", name, spec.name);
  }
  spec.user_metrics.clear();
  spec.reported = code.scores;
  spec.can_rewind = false;  // nothing says where its updates begin
  spec.own_step =
      std::bind_front(&StepTaker::take, std::make_shared<StepTaker>(std::move(code), program));
}

}  // namespace abreast::engine
