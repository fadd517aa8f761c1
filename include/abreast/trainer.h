#pragma once

#include <abreast/model.h>

#include <map>
#include <optional>
#include <ranges>

namespace abreast {

// Holds CPU tensors whose first axis is the batch.
struct Batch {
  Tensors inputs;
  Tensors labels;
};

struct ABREAST_PUBLIC Data {
  struct Sample {
    int64_t index = 0;
    // Use this seed for augmentation. It depends only on the job's seed, the epoch and the index.
    uint64_t seed = 0;
  };

  Data(const at::Tensor& inputs, const at::Tensor& labels);
  // Each worker calls `fetch` for its own samples, ahead of time and on a background thread.
  Data(int64_t size, std::function<Batch(const std::vector<Sample>&)> fetch)
      : size(size), fetch(std::move(fetch)) {}

  int64_t size;
  std::function<Batch(const std::vector<Sample>&)> fetch;
  // For a model with a sequence() input, this returns a sample's number of time steps. Abreast uses
  // it to batch samples of similar length.
  std::function<int64_t(const Sample&)> length;
  // If this is set, it is called with the model's outputs for every sample, in the worker that
  // computed them.
  std::function<void(const std::vector<Sample>&, const Tensors& outputs)> watch;
};

// What a loss function returns. It must return the same kind in every call.
struct LossValue {
  // Takes the loss of the whole batch, or one row of losses for each sample. A function that
  // returns this is given the outputs and the labels of the whole batch, in every worker.
  LossValue(at::Tensor mean) : value(std::move(mean)) {}
  // The loss of the whole batch is the sum of all totals divided by the sum of all counts. A
  // function that returns this is given only the worker's own samples, which is faster.
  LossValue(at::Tensor total, at::Tensor count)
      : value(std::move(total)), count(std::move(count)) {}

  at::Tensor value;
  at::Tensor count;
};
using LossFunction = std::function<LossValue(const Tensors& outputs, const Tensors& labels)>;

// Defines a metric as the sum of all totals divided by the sum of all counts, so its value does not
// depend on how the samples are divided between workers.
struct Metric {
  std::string name;
  LossFunction measure;
};

// Converts the outputs for one sample, which are CPU tensors, to a string.
using Reader = std::function<std::string(int64_t sample, const Tensors& outputs)>;

struct Trained {
  // This is the content of report.json.
  std::string report;
  // The weights are memory-mapped from a file, so they use memory only when they are read.
  std::map<std::string, at::Tensor> weights;
};

// Create a Trainer at the top of main(). In the process that the user started, the constructor runs
// the program again as one worker for each device, supervises the workers, and exits. In the
// workers, the constructor returns.
//
// Training returns in only one worker, so the rest of the program runs once. By then the model's
// modules hold their trained weights. An exception that escapes from main() is reported once.
class ABREAST_PUBLIC Trainer {
 public:
  // The options are those of `abreast train`, without their dashes.
  explicit Trainer(const Arguments& options = {});
  // Options on the command line override those in `options`.
  Trainer(int argc, char** argv, const Arguments& options = {});

  // Trains the model. If `loss` is empty, the option "loss" names the loss to use.
  Trained fit(Model& model, const Data& data, const LossFunction& loss = {},
              const std::optional<Data>& validation = {}, const std::vector<Metric>& metrics = {});
  // Returns the string that `read` made for each sample. Call it from a Command whose work is
  // prediction. Like fit(), it returns in only one worker.
  std::vector<std::string> predict(Model& model, const Data& data, const Reader& read);

  // Adds a line to the progress messages and to the report. Any worker may call it.
  void tell(const std::string& message);

  // These return this worker's rank and the world size, among the workers that are training.
  int rank() const;
  int size() const;
  // Returns the tensors of all workers. Every worker must call it.
  Tensors all_gather(const at::Tensor& tensor);
};

// Lets the program run its own training loop, under any plan. Every worker must make the same calls
// in the same order.
class ABREAST_PUBLIC Loop {
 public:
  // Abreast plans for batches like `example`, so pass it the first batch.
  Loop(Trainer& trainer, Model& model, LossFunction loss, const Batch& example);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  // Returns the step numbers from 0 to `count` - 1, without those that were done before a resume.
  std::ranges::iota_view<int64_t, int64_t> steps(int64_t count);
  // Trains on the whole batch, of which each worker computes its part, and returns the batch's
  // loss.
  at::Tensor step(const Batch& batch);
  Tensors predict(const Tensors& inputs);
  void set_learning_rate(double rate);
  Trained finish();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace abreast
