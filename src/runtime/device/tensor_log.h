#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

namespace abreast::engine {

// Takes tensors back to the values that they had at one moment. It is cheap enough for every step,
// since it copies only the small ones. Of the others it can tell whether they have changed.
class TensorLog {
 public:
  enum class Care {
    copy,    // whatever its size
    watch,   // its version counter, and a few of its elements
    sample,  // those elements alone, since it shares its counter with other tensors
  };
  struct Item {
    at::Tensor tensor;
    Care care = Care::watch;
  };

  // Beside those that must be copied, it copies the smallest that fit in the budget.
  void record(std::vector<Item> items, int64_t budget_bytes);
  // Whether it has copied every tensor of this size.
  bool has_copied(size_t bytes) const { return bytes <= largest_copied_; }
  // Returns false, and changes nothing, if a tensor that it did not copy has changed.
  bool roll_back();

 private:
  struct Entry {
    at::Tensor tensor;
    Care care = Care::watch;
    char* data = nullptr;  // null unless the elements lie side by side
    size_t bytes = 0;
    int64_t version = 0;
    bool is_repeat = false;  // an earlier entry has the same memory
    bool is_copied = false;
  };
  using Views = std::map<std::tuple<char*, size_t, bool>, at::Tensor>;

  void choose_copies(int64_t budget_bytes);
  // Both give the bytes of the entries that are copied, or the samples of the others.
  std::string read_host(bool copied) const;
  at::Tensor read_device(bool copied, Views& views) const;
  bool has_changed() const;

  std::vector<Entry> entries_;
  size_t largest_copied_ = 0;
  std::string host_copies_;
  std::string host_samples_;
  at::Tensor device_copies_;
  at::Tensor device_samples_;
  Views views_;  // are kept from step to step, because making them costs more than the copy
};

}  // namespace abreast::engine
