#pragma once

#include "core/graph/settings.h"
#include "train/layers/activation.h"

namespace abreast::engine {

// What the labels must be.
enum class Labels {
  any,            // shaped like the output
  probabilities,  // shaped like the output, and from 0 to 1
  own,            // as they come, for a loss that the user wrote
  classes,        // one index for the output's last axis
  any_classes,    // the same, but one out of range is merely a miss
};

// A model's output. If that ends in a sigmoid or a softmax, a cross-entropy takes what goes into
// it, and so keeps its gradient where the probabilities round to 0 or 1.
class Estimate {
 public:
  // `link` is null if the values are the output itself.
  Estimate(at::Tensor values, const Activation* link) : values_(std::move(values)), link_(link) {}

  bool has_logits_of(std::string_view link) const {
    return link_ != nullptr && link_->name == link;
  }
  const at::Tensor& logits() const { return values_; }
  const at::Tensor& output() const {
    if (!output_.defined()) output_ = link_ == nullptr ? values_ : link_->apply(values_);
    return output_;
  }

 private:
  at::Tensor values_;
  const Activation* link_;
  mutable at::Tensor output_;
};

// One value for each position of an output, which is to say without its last axis.
struct Criterion {
  Labels labels = Labels::any;
  std::function<at::Tensor(const Estimate&, const at::Tensor& labels)> values;
  std::string_view link;                 // that it would undo
  std::optional<int64_t> ignored_class;  // such positions do not count
  bool sees_whole_batch = false;         // as sharded tensors, so that it may mix the samples
};

struct Loss {
  // What the sum over a batch is divided by: its positions that count, their weights, or nothing.
  enum class Divisor { positions, weights, none };

  std::string name;
  Criterion criterion;
  Divisor divisor = Divisor::positions;
};

// From Keras' record of a loss or a metric, its criterion if the user wrote it.
using UserCriteria = std::function<std::optional<Criterion>(const Settings&)>;

Loss read_loss(Settings settings, const UserCriteria& own = {});

// Any loss can be a metric too.
std::optional<Criterion> find_loss(Settings& settings);

}  // namespace abreast::engine
