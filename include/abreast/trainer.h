#pragma once

#include <abreast/model.h>

#include <map>
#include <optional>
#include <ranges>

namespace abreast {

// Tensors on the host, with the samples as their first axis.
struct Batch {
  Tensors inputs;
  Tensors labels;
};

struct ABREAST_PUBLIC Data {
  struct Sample {
    int64_t index = 0;
    uint64_t seed = 0;  // for augmentation: it follows the job's seed, the epoch and the index
  };

  Data(const at::Tensor& inputs, const at::Tensor& labels);
  // Each worker fetches its own samples, ahead of time, on a thread of its own.
  Data(int64_t size, std::function<Batch(const std::vector<Sample>&)> fetch)
      : size(size), fetch(std::move(fetch)) {}

  int64_t size;
  std::function<Batch(const std::vector<Sample>&)> fetch;
  // For a model with a sequence(): a sample's steps. Batches are then made of similar lengths.
  std::function<int64_t(const Sample&)> length;
  // If set, it is shown the outputs of all samples, in whichever worker has them.
  std::function<void(const std::vector<Sample>&, const Tensors& outputs)> watch;
};

// The loss of some of a batch's samples.
struct LossValue {
  // Their mean, or a row for each.
  LossValue(at::Tensor mean) : value(std::move(mean)) {}
  // The batch's loss is the sum of all totals over the sum of all counts.
  LossValue(at::Tensor total, at::Tensor count)
      : value(std::move(total)), count(std::move(count)) {}

  at::Tensor value;
  at::Tensor count;
};
using LossFunction = std::function<LossValue(const Tensors& outputs, const Tensors& labels)>;

// A score that is the sum of all totals over the sum of all counts, however the samples are shared.
struct Metric {
  std::string name;
  LossFunction measure;
};

// Makes a text of each sample's outputs, which are on the host.
using Reader = std::function<std::string(int64_t sample, const Tensors& outputs)>;

struct Trained {
  std::string report;  // the text of report.json
  std::map<std::string, at::Tensor>
      weights;  // mapped from a file, so they take memory only once read
};

// Make one at the top of main(). In the process that was started, it runs the program again on each
// device, supervises those workers, and exits. In the workers it returns.
//
// Training returns in one worker alone, so the rest of the program runs once, and the model's
// modules then have their trained weights. An exception that leaves main() is reported once.
class ABREAST_PUBLIC Trainer {
 public:
  // The options are those of `abreast train`, without their dashes.
  explicit Trainer(const Arguments& options = {});
  // The command line wins over them.
  Trainer(int argc, char** argv, const Arguments& options = {});

  // Without a function, the loss is that of the option "loss".
  Trained fit(Model& model, const Data& data, const LossFunction& loss = {},
              const std::optional<Data>& validation = {}, const std::vector<Metric>& metrics = {});
  // In a Command that predicts. It returns in one worker alone, with every sample's text.
  std::vector<std::string> predict(Model& model, const Data& data, const Reader& read);

  // Any worker may add a line to the progress messages and the report.
  void tell(const std::string& message);

  // Among the workers that are training.
  int rank() const;
  int size() const;
  // Every worker's tensor. All must call it.
  Tensors all_gather(const at::Tensor& tensor);
};

// Steps that the program drives, under any plan. Every worker makes the same calls.
class ABREAST_PUBLIC Loop {
 public:
  // It plans by the first batch.
  Loop(Trainer& trainer, Model& model, LossFunction loss, const Batch& example);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  // The numbers from 0 up to `count`, less those of the steps that a checkpoint has behind it.
  std::ranges::iota_view<int64_t, int64_t> steps(int64_t count);
  // Takes the whole batch, and returns its loss.
  at::Tensor step(const Batch& batch);
  Tensors predict(const Tensors& inputs);
  void set_learning_rate(double rate);
  Trained finish();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace abreast
