#include "core/data/order.h"

#include <algorithm>
#include <numeric>

namespace abreast::engine {
namespace {

// Fisher and Yates by hand: std::shuffle differs between standard libraries.
std::vector<int64_t> permutation(int64_t count, RandomKey key) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[key.bits(i) % (i + 1)]);
  return order;
}

}  // namespace

BatchOrder::BatchOrder(Samples samples, int64_t batch_size, std::optional<uint64_t> shuffle_seed,
                       Length length)
    : samples_(std::move(samples)),
      batch_size_(batch_size),
      seed_(shuffle_seed),
      length_(std::move(length)) {
  for (const Range run : samples_) starts_.push_back(std::exchange(count_, count_ + run.size()));
}

int64_t BatchOrder::size_of(int64_t step) const {
  return std::min(batch_size_, count_ - step % steps_per_epoch() * batch_size_);
}

int64_t BatchOrder::sample_at(int64_t index) const {
  const auto run = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  return index + samples_[run].begin - starts_[run];
}

void BatchOrder::shuffle(int64_t epoch) {
  const RandomKey key = RandomKey(*seed_).with("shuffle").with(epoch);
  shuffled_ = permutation(count_, key);
  if (length_) group_by_length(epoch, key.with("batches"));
  shuffled_epoch_ = epoch;
}

// Sorting only pools of the shuffle leaves the batches different in each epoch. Within a batch the
// shuffle's order stays, so that a part of its samples has that part of its frames.
void BatchOrder::group_by_length(int64_t epoch, RandomKey key) {
  constexpr int64_t kPoolBatches = 32;
  const int64_t full = count_ / batch_size_;
  // A length, and a place in the shuffle.
  std::vector<std::pair<int64_t, int64_t>> ranked(full * batch_size_);
  for (int64_t i = 0; i < std::ssize(ranked); ++i)
    ranked[i] = {length_(epoch, sample_at(shuffled_[i])), i};
  const auto batches = [&](int64_t first, int64_t count) {
    return std::span(ranked).subspan(first * batch_size_,
                                     std::min(count, full - first) * batch_size_);
  };
  for (int64_t first = 0; first < full; first += kPoolBatches)
    std::ranges::sort(batches(first, kPoolBatches));
  const std::vector<int64_t> plain = shuffled_;
  auto next = shuffled_.begin();
  for (const int64_t batch : permutation(full, key)) {
    std::ranges::sort(batches(batch, 1), {}, [](const auto& entry) { return entry.second; });
    for (const auto& [length, place] : batches(batch, 1)) *next++ = plain[place];
  }
}

std::vector<int64_t> BatchOrder::samples_of(int64_t step, Range positions) {
  if (const int64_t epoch = step / steps_per_epoch(); seed_ && epoch != shuffled_epoch_)
    shuffle(epoch);
  std::vector<int64_t> samples(positions.size());
  std::iota(samples.begin(), samples.end(),
            step % steps_per_epoch() * batch_size_ + positions.begin);
  for (int64_t& sample : samples) sample = sample_at(seed_ ? shuffled_[sample] : sample);
  return samples;
}

}  // namespace abreast::engine
