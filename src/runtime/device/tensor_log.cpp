#include "runtime/device/tensor_log.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <cstring>

namespace abreast::engine {
namespace {

constexpr int64_t kSampledBytes = 16;

// Each sampled byte is the lowest of a number, which nearly any change to that number changes.
int64_t sample_stride(size_t bytes) {
  return static_cast<int64_t>(bytes / kSampledBytes / sizeof(double) * sizeof(double));
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

char* dense_data(const at::Tensor& tensor) {
  const bool is_dense = tensor.has_storage() && tensor.is_non_overlapping_and_dense();
  return is_dense ? static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())) : nullptr;
}

at::Tensor bytes_view(char* data, size_t bytes, c10::Device device, bool is_whole) {
  const int64_t size = is_whole ? static_cast<int64_t>(bytes) : kSampledBytes;
  const int64_t stride = is_whole ? 1 : sample_stride(bytes);
  return at::for_blob(data, size)
      .strides(at::IntArrayRef(stride))
      .options(at::TensorOptions(at::kByte).device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace

void TensorLog::record(std::vector<Item> items, int64_t budget_bytes) {
  entries_.clear();
  for (auto& [tensor, care] : items) {
    if (tensor.numel() == 0) continue;
    Entry entry{.care = care, .data = dense_data(tensor), .version = version_of(tensor)};
    entry.bytes = tensor.nbytes();
    entry.tensor = std::move(tensor);
    entries_.push_back(std::move(entry));
  }
  choose_copies(budget_bytes);
  host_copies_ = read_host(/*copied=*/true);
  host_samples_ = read_host(/*copied=*/false);
  Views views;
  device_copies_ = read_device(/*copied=*/true, views);
  device_samples_ = read_device(/*copied=*/false, views);
  views_ = std::move(views);
}

void TensorLog::choose_copies(int64_t budget_bytes) {
  ska::flat_hash_map<char*, const Entry*> firsts(2 * entries_.size());
  std::vector<size_t> sizes;
  for (Entry& entry : entries_) {
    const Entry* first = firsts.emplace(entry.data, &entry).first->second;
    entry.is_repeat = first != &entry && first->bytes == entry.bytes;
    if (entry.is_repeat && first->care == Care::copy) entry.care = Care::copy;
    if (!entry.is_repeat && entry.care != Care::copy) sizes.push_back(entry.bytes);
  }
  std::ranges::sort(sizes);
  const auto too_large = std::ranges::find_if(
      sizes, [&](size_t size) { return (budget_bytes -= static_cast<int64_t>(size)) < 0; });
  largest_copied_ = too_large == sizes.end() ? SIZE_MAX : *too_large - 1;
  for (Entry& entry : entries_)
    entry.is_copied =
        entry.data != nullptr && (entry.care == Care::copy || has_copied(entry.bytes));
}

std::string TensorLog::read_host(bool copied) const {
  std::string bytes;
  bytes.reserve(copied ? host_copies_.size() : host_samples_.size());
  for (const Entry& entry : entries_) {
    if (entry.is_copied != copied || entry.is_repeat || entry.data == nullptr ||
        !entry.tensor.is_cpu())
      continue;
    if (copied) bytes.append(entry.data, entry.bytes);
    for (int64_t i = 0; !copied && i < kSampledBytes; ++i)
      bytes += entry.data[i * sample_stride(entry.bytes)];
  }
  return bytes;
}

at::Tensor TensorLog::read_device(bool copied, Views& views) const {
  std::vector<at::Tensor> parts;
  for (const Entry& entry : entries_) {
    if (entry.is_copied != copied || entry.is_repeat || entry.data == nullptr ||
        entry.tensor.is_cpu())
      continue;
    const Views::key_type key{entry.data, entry.bytes, copied};
    const auto known = views_.find(key);
    parts.push_back(views[key] = known != views_.end() ? known->second
                                                       : bytes_view(entry.data, entry.bytes,
                                                                    entry.tensor.device(), copied));
  }
  return parts.empty() ? at::Tensor() : at::cat(parts);
}

bool TensorLog::has_changed() const {
  const auto is_other = [](const Entry& entry) {
    const bool is_watched = !entry.is_copied && entry.care != Care::sample;
    return dense_data(entry.tensor) != entry.data || entry.tensor.nbytes() != entry.bytes ||
           (is_watched && version_of(entry.tensor) != entry.version);
  };
  if (std::ranges::any_of(entries_, is_other) || read_host(/*copied=*/false) != host_samples_)
    return true;
  Views views;
  return device_samples_.defined() && !read_device(/*copied=*/false, views).equal(device_samples_);
}

bool TensorLog::roll_back() {
  if (has_changed()) return false;
  size_t on_host = 0;
  int64_t on_device = 0;
  for (const Entry& entry : entries_) {
    if (!entry.is_copied || entry.is_repeat) continue;
    if (entry.tensor.is_cpu()) {
      // Memory that has not changed may be a file's that cannot be written.
      const char* copy = &host_copies_[std::exchange(on_host, on_host + entry.bytes)];
      if (std::memcmp(entry.data, copy, entry.bytes) != 0)
        std::memcpy(entry.data, copy, entry.bytes);
      continue;
    }
    const at::Tensor& view = views_.at({entry.data, entry.bytes, true});
    view.copy_(device_copies_.narrow(0, on_device, view.numel()));
    on_device += view.numel();
  }
  return true;
}

}  // namespace abreast::engine
