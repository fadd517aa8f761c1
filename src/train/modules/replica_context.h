#pragma once

#include <functional>

#include "train/loss/objective.h"

// A user's code knows nothing of its peers. So in a worker a few of LibTorch's operators are ours,
// whichever language calls them: batch normalisation takes the statistics of the whole batch,
// cross-entropies note what they divided by, and GRUs and linear layers use our kernels on a CPU.
namespace abreast::engine {

// Installs those operators. Outside a ReplicaScope they do what LibTorch's do.
void take_over_operators();

// How the user's code that now runs on this thread shares its batch.
struct ReplicaContext {
  Communicator* group = nullptr;  // whose statistics span the batch; null for nobody
  bool has_samples = true;        // if not, it runs on a dummy batch, which has no weight
  bool is_doubled = false;        // its one sample is there twice, and counts once
  bool adds_in_place = false;     // nobody will ask for a weight's gradient, but in its .grad

  // The batch's statistics, in the order of the calls. Any that are there already are used again.
  Tensors* statistics = nullptr;
  size_t next_statistic = 0;
  // It is called before each normalisation's collective, with a tensor that identifies the layer.
  std::function<void(const at::Tensor& mark)> hook;
};

class ReplicaScope {
 public:
  explicit ReplicaScope(ReplicaContext context);
  ReplicaScope(const ReplicaScope&) = delete;
  ReplicaScope& operator=(const ReplicaScope&) = delete;
  ~ReplicaScope();

  // It is null outside any scope.
  static ReplicaContext* current();

 private:
  ReplicaContext context_;
  ReplicaContext* outer_;
};

struct Normalization {
  at::Tensor weight;  // any of the four may be undefined
  at::Tensor bias;
  at::Tensor mean;
  at::Tensor variance;
  double momentum = 0;  // the part of the averages that is kept
  double epsilon = 0;
  bool averages_unbiased = true;
};

// In training, over all axes but the second, and over the current scope's group.
at::Tensor normalize_batch(const at::Tensor& x, const Normalization& given);

// A loss as users write it: the mean over these samples, or a value for each, or their sum. A
// cross-entropy's mean is over the positions that it counted.
SumAndCount measure_loss(const at::Tensor& loss, int64_t samples, bool is_sum = false);

}  // namespace abreast::engine
