#include "train/trainer/whole_batch_loss.h"

#include <ATen/ops/zeros.h>

namespace abreast::engine {
namespace {

bool has_samples(const UnscoredPart& unscored) {
  return !unscored.part.positions.empty();
}

// Each replica writes its rows among zeros, so the sum is the batch. float64 holds any label.
Tensors gather_parts(const std::vector<UnscoredPart>& parts, int64_t batch_size, c10::Device device,
                     const std::function<const Tensors&(const UnscoredPart&)>& tensors_of) {
  const Sharing& first = *parts.front().part.sharing;
  Tensors batch = tensors_of(parts.front());
  if (first.shape_source) {
    batch = with_known_shapes(batch, *first.replicas, *first.shape_source,
                              has_samples(parts.front()), device);
  }
  for (size_t i = 0; i < batch.size(); ++i) {
    if (!batch[i].defined()) continue;
    const at::ScalarType type = batch[i].scalar_type();
    const at::Tensor all =
        at::zeros(batched(batch_size, batch[i].sizes().slice(1).vec()),
                  batch[i].options().dtype(type == at::kFloat ? type : at::kDouble));
    for (const UnscoredPart& unscored : parts) {
      const Range rows = unscored.part.positions;
      if (!rows.empty()) all.slice(0, rows.begin, rows.end).copy_(tensors_of(unscored)[i]);
    }
    if (first.replicas != nullptr) first.replicas->all_reduce(all).wait();
    batch[i] = all.to(type);
  }
  return batch;
}

}  // namespace

// A replica with no samples has no outputs with which to join a loss's collectives.
bool needs_gathered_outputs(const LossTraits& loss, const Sharing* sharing) {
  if (!loss.is_user_code || sharing->partition->rows().size() == 1) return false;
  if (loss.takes_plain_tensors) return true;
  return sharing->partition->mesh().group != nullptr ? sharing->shape_source.has_value()
                                                     : loss.traffic.collectives > 0;
}

std::vector<Objective::Score> score_gathered(const Objective& objective, const Step& step,
                                             const std::vector<UnscoredPart>& parts,
                                             const Tensors& all_labels, c10::Device device) {
  const auto gathered = [&](const std::function<const Tensors&(const UnscoredPart&)>& tensors_of) {
    return gather_parts(parts, step.batch_size, device, tensors_of);
  };
  const Tensors outputs = gathered([](auto& own) -> auto& { return own.part.outputs; });
  Targets targets{all_labels};
  if (all_labels.empty())
    targets.labels = gathered([](auto& own) -> auto& { return own.targets.labels; });
  targets.weights = gathered([](auto& own) -> auto& { return own.targets.weights; });
  std::vector<Objective::Score> scores(parts.size());
  const auto own = std::ranges::find_if(parts, has_samples);
  if (own == parts.end()) return scores;

  targets.divisors = own->targets.divisors;
  Step whole = step;
  whole.positions = {0, step.batch_size};
  const Objective::Score score = objective.score(whole, outputs, targets);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Range rows = parts[i].part.positions;
    if (rows.empty()) continue;
    if (rows.begin == 0) scores[i] = score;
    scores[i].gradients = score.gradients;
    for (at::Tensor& gradient : scores[i].gradients)
      gradient = gradient.defined() ? gradient.slice(0, rows.begin, rows.end) : gradient;
  }
  return scores;
}

}  // namespace abreast::engine
