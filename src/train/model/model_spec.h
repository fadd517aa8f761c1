#pragma once

// What a front end makes of a user's model. Nothing that reads it knows where the model came from.

#include <functional>
#include <memory>
#include <optional>

#include "core/plan/memory_planner.h"
#include "runtime/device/tensor_log.h"
#include "runtime/executor/model_part.h"
#include "train/loss/objective.h"
#include "train/model/architecture.h"
#include "train/optim/optimizer.h"

namespace abreast::engine {

// Reads a model's first weights, and writes the trained ones in its front end's own format. Every
// worker of the plan makes each call, and the leader writes into the descriptor.
class ModelSerializer {
 public:
  ModelSerializer() = default;
  ModelSerializer(const ModelSerializer&) = delete;
  ModelSerializer& operator=(const ModelSerializer&) = delete;
  virtual ~ModelSerializer() = default;

  virtual void load_weights(const ModelPart& model) const = 0;
  virtual void load_optimizer(const ModelPart& /*model*/, Optimizer& /*optimizer*/) const {}
  virtual Saved save(const ModelPart& model, const Optimizer& optimizer, int descriptor) const = 0;

  // Writes the states of its stateful layers alone.
  virtual void save_states(const ModelPart& /*model*/, int /*descriptor*/) const {}

  // Callbacks run in the supervisor's process. These carry the state there and back.
  virtual Saved save_for_callbacks(const ModelPart& model, const Optimizer& optimizer,
                                   int descriptor) const {
    return save(model, optimizer, descriptor);
  }
  virtual void load_from_callbacks(const ModelPart& model, Optimizer& optimizer,
                                   int descriptor) const = 0;
  // `options` is a JSON object with new values for some of a built-in optimizer's options.
  virtual void amend_optimizer(Optimizer& /*optimizer*/, const std::string& /*options*/) {
    throw internal_error("this kind of model has no optimizer options to change");
  }
};

// Takes a program's objects back to the end of the last step; see LiveState.
struct Rewinder {
  // Notes how the objects are now, and adds their tensors to the list.
  std::function<void(std::vector<TensorLog::Item>&)> record;
  // Is called once those tensors have their old values. It throws if some change cannot be undone.
  std::function<void()> rewind;
};

// What a program's objects hold beside the weights, such as counters and an optimizer's options.
struct ObjectState {
  std::function<std::string()> save;
  std::function<void(const std::string&)> load;
  // Every worker calls this before the leader saves, to make any sharded tensors in it whole.
  std::function<void()> gather;
  Rewinder rewinder;
};

// How the engine calls back into the user's code. Each may be empty.
struct ModelHooks {
  // Gives the same model as a node for each layer, with the same parameters and outputs. It throws
  // if there is no such graph.
  std::function<Graph()> trace;
  // Is told where the parameters that this worker holds are kept from now on.
  std::function<void(const ParameterStore&)> adopt;
  // Lists what must be the same in all workers, beside the weights; see check_replicas().
  std::function<std::string()> settings;
  ObjectState objects;
  // A model that has these two can pool its memory. The first tries it on this many samples, with
  // weights that are made up in the pool that it is given; a peak below 0 means that it cannot.
  std::function<Activations(int64_t samples, std::shared_ptr<sharding::Pool>)> measure_activations;
  std::function<void(const std::vector<int>& blocks)> recompute;
};

// Gives some rows of a batch's inputs, labels and samples' weights.
using FetchRows = std::function<Tensors(const SliceRequest&)>;
// Takes a step in place of the engine's, update and all. It returns this worker's term of the sums.
using OwnStep = std::function<at::Tensor(ModelPart&, const Step&, const FetchRows&)>;

struct ModelSpec {
  std::string name;
  Architecture architecture;
  std::vector<PlaceRule> placement;

  // The losses and metrics that have names, and those that are the user's functions. If there are
  // any of the latter, the first of them is the loss. A prediction has neither.
  std::vector<HeadSpec> heads;
  std::vector<UserMetric> user_metrics;
  std::optional<OptimizerSpec> optimizer;  // only if the job trains
  // A model with a step of its own has only the scores that this reports.
  OwnStep own_step;
  std::vector<Metric> reported;

  bool batches_may_grow = false;  // beyond the size that the plan is made for
  bool can_rewind = true;         // whether the hooks know all that a step changes

  std::unique_ptr<ModelSerializer> serializer;
  ModelHooks hooks;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;

  bool has_user_loss() const { return !user_metrics.empty() || own_step; }
};

}  // namespace abreast::engine
