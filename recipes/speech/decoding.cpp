#include "speech/decoding.h"

#include <map>

namespace recipes::speech {
namespace {

// Stores prefixes as a tree, so that extending one does not copy it.
class PrefixTree {
 public:
  // A prefix is the index of its parent prefix, and the label that follows the parent.
  using Prefix = std::pair<int64_t, int64_t>;
  static constexpr Prefix kEmpty{-1, -1};

  int64_t number_of(Prefix prefix) {
    const auto [found, is_new] = numbers_.emplace(prefix, std::ssize(all_));
    if (is_new) all_.push_back(prefix);
    return found->second;
  }

  Labels labels_of(Prefix prefix) const {
    Labels labels;
    for (; prefix != kEmpty; prefix = all_[prefix.first]) labels.push_back(prefix.second);
    return {labels.rbegin(), labels.rend()};
  }

 private:
  std::vector<Prefix> all_;
  std::map<Prefix, int64_t> numbers_;
};

// Holds the probabilities of the paths that spell a prefix and end in a blank or in a label.
struct Probabilities {
  double blank = 0;
  double label = 0;

  double sum() const { return blank + label; }
};

using Beam = std::vector<std::pair<PrefixTree::Prefix, Probabilities>>;

// Returns the `width` most likely prefixes, best first. Their probabilities are divided by the best
// one's, because they would otherwise underflow.
Beam prune(const std::map<PrefixTree::Prefix, Probabilities>& all, int64_t width) {
  Beam beam(all.begin(), all.end());
  std::ranges::stable_sort(beam, std::greater(),
                           [](const auto& entry) { return entry.second.sum(); });
  beam.resize(std::min(width, std::ssize(beam)));
  const double best = beam.front().second.sum();
  for (auto& [prefix, probabilities] : beam)
    probabilities = {probabilities.blank / best, probabilities.label / best};
  return beam;
}

}  // namespace

Labels decode_greedily(const at::Tensor& logits) {
  const int64_t blank = logits.size(1) - 1;
  const at::Tensor best = logits.argmax(1).cpu();
  Labels labels(best.const_data_ptr<int64_t>(), best.const_data_ptr<int64_t>() + best.numel());
  labels.erase(std::ranges::unique(labels).begin(), labels.end());
  std::erase(labels, blank);
  return labels;
}

Labels decode_with_beam(const at::Tensor& logits, int64_t width) {
  const int64_t blank = logits.size(1) - 1;
  const at::Tensor all = logits.to(at::kCPU, at::kDouble).softmax(1).nan_to_num(1);
  // Only the most likely labels of a step can enter the beam, so the search skips the others. That
  // matters for vocabularies with thousands of characters.
  const at::Tensor likeliest =
      std::get<1>(all.narrow(1, 0, blank).topk(std::min(width + 1, blank), 1));
  PrefixTree prefixes;
  Beam beam{{PrefixTree::kEmpty, {.blank = 1}}};
  for (int64_t step = 0; step < all.size(0); ++step) {
    const auto probability = all.accessor<double, 2>()[step];
    const auto candidates = likeliest.accessor<int64_t, 2>()[step];
    std::map<PrefixTree::Prefix, Probabilities> next;
    for (const auto& [prefix, before] : beam) {
      const int64_t last = prefix.second;
      next[prefix].blank += before.sum() * probability[blank];
      if (prefix != PrefixTree::kEmpty) next[prefix].label += before.label * probability[last];
      const int64_t parent = prefixes.number_of(prefix);
      for (int64_t i = 0; i < candidates.size(0); ++i) {
        const int64_t label = candidates[i];
        next[{parent, label}].label +=
            (label == last ? before.blank : before.sum()) * probability[label];
      }
    }
    beam = prune(next, width);
  }
  return prefixes.labels_of(beam.front().first);
}

int64_t steps_needed(const Labels& labels) {
  int64_t steps = std::ssize(labels);
  for (size_t i = 1; i < labels.size(); ++i) steps += labels[i] == labels[i - 1] ? 1 : 0;
  return steps;
}

}  // namespace recipes::speech
