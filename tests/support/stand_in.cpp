#include "support/stand_in.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <chrono>
#include <cmath>
#include <map>
#include <mutex>

#include "base/atomic_file.h"
#include "base/error.h"
#include "base/text.h"

namespace abreast::testing {
namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kCount = 4;

// Each thread has a device of its own, as each worker does.
struct ThreadState {
  c10::DeviceIndex index = 0;
  int64_t host_waits = 0;
  bool emulating = false;  // the copies that carry out an operation are not the program's
  int64_t queued = 0;      // places in the device's queue
  int64_t finished = 0;
  std::map<int64_t, std::pair<at::Tensor, at::Tensor>> background_copies;

  void finish_up_to(int64_t place) {
    finished = std::max(finished, place);
    std::erase_if(background_copies, [&](const auto& entry) {
      if (entry.first <= finished) entry.second.first.copy_(entry.second.second);
      return entry.first <= finished;
    });
  }

  void wait_for_everything() {
    if (emulating) return;
    ++host_waits;
    finish_up_to(queued);
  }
};
thread_local ThreadState state;

// STAND_IN_INTRUDER=WAITS,BYTES,FILE: once the host has waited that often, another program leaves
// the device only so many bytes, and tells nobody. The file keeps it there for later processes.
int64_t left_by_intruder() {
  static const char* const setting = std::getenv("STAND_IN_INTRUDER");
  if (setting == nullptr) return INT64_MAX;
  const std::vector<std::string> fields = split(setting, ',');
  if (!std::filesystem::exists(fields[2])) {
    if (state.host_waits < std::stoll(fields[0])) return INT64_MAX;
    write_file(fields[2], "");
  }
  return std::stoll(fields[1]);
}

class TrackingAllocator final : public c10::Allocator {
 public:
  explicit TrackingAllocator(c10::DeviceType type) : type_(type) {}

  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        type_ != kType || std::cmp_less_equal(bytes_ + bytes, std::min(limit_, left_by_intruder())),
        "stand-in: out of memory");
    auto* address = static_cast<char*>(operator new(bytes, kAlignment));
    blocks_[address] = bytes;
    peak_ = std::max(peak_, bytes_ += bytes);
    const auto release = [this](void* block) {
      const std::scoped_lock lock(mutex_);
      bytes_ -= blocks_.extract(static_cast<char*>(block)).mapped();
      operator delete(block, kAlignment);
    };
    const c10::Device device = type_ == kType ? c10::Device(kType, state.index) : c10::kCPU;
    return c10::InefficientStdFunctionContext::makeDataPtr(address, release, device);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool owns(const void* block) const {
    const std::scoped_lock lock(mutex_);
    return blocks_.contains(static_cast<const char*>(block));
  }

 private:
  friend class StandInMemory;
  static constexpr std::align_val_t kAlignment{64};

  c10::DeviceType type_;
  mutable std::mutex mutex_;
  std::map<const char*, size_t> blocks_;
  size_t bytes_ = 0;
  size_t peak_ = 0;
  int64_t limit_ = INT64_MAX;
};

TrackingAllocator& device_memory() {
  static auto* const allocator = new TrackingAllocator(kType);
  return *allocator;
}

TrackingAllocator& pinned_memory() {
  static auto* const allocator = new TrackingAllocator(c10::kCPU);
  return *allocator;
}

class StandInMemory final : public DeviceMemory {
 public:
  int64_t available_bytes() const override { return int64_t{4} << 30; }
  void set_limit(int64_t bytes) override { device_memory().limit_ = bytes; }
  int64_t used_bytes() const override { return static_cast<int64_t>(device_memory().bytes_); }
  int64_t peak_bytes() const override { return static_cast<int64_t>(device_memory().peak_); }
  void reset_peak() override { device_memory().peak_ = device_memory().bytes_; }
  void release_cache() override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned_memory().owns(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory(); }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  struct Event {
    int64_t place;
    std::chrono::steady_clock::time_point time;
  };

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kCount; }
  c10::Device getDevice() const override { return {kType, state.index}; }
  void setDevice(c10::Device device) const override { state.index = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(state.index, device.index())};
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new Event{++state.queued, std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  // The slowest device there could be: it gets no further than the host has waited for.
  bool queryEvent(void* event) const override {
    return static_cast<Event*>(event)->place <= state.finished;
  }
  void synchronizeEvent(void* event) const override {
    const int64_t place = static_cast<Event*>(event)->place;
    place == state.queued ? state.wait_for_everything() : state.finish_up_to(place);
  }
  void synchronizeDevice(c10::DeviceIndex) const override { state.wait_for_everything(); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "stand-in: an event has not passed yet");
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                       tensor.options().device(at::kCPU));
}

void check_bound(const std::optional<c10::Device>& device) {
  TORCH_CHECK(!device || !device->has_index() || device->index() == state.index,
              "stand-in: a thread that is bound to device ", int{state.index}, " used ", *device);
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  check_bound(device);
  return at::detail::empty_generic(size, &device_memory(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  check_bound(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(type));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (from.numel() == 0) return to;
  if (from.is_cpu() || to.is_cpu()) {
    const at::Tensor& host = to.is_cpu() ? to : from;
    // Where there is a real GPU, LibTorch pins memory through CUDA instead.
    const bool pinned = pinned_memory().owns(host.storage().data()) || at::Context::hasCUDA();
    if (!non_blocking || !pinned) {
      state.wait_for_everything();
    } else if (to.is_cpu()) {
      state.background_copies[++state.queued] = {to.fill_(NAN), on_host(from).clone()};
      return to;
    }
  }
  on_host(to).copy_(on_host(from));
  return to;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is the dispatcher's
const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == size) return tensor;
  const at::Tensor fresh = empty(size, tensor.scalar_type(), {}, {}, {}, format);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, to.is_cpu() ? to : resize(to, from.sizes(), {}), false);
}

at::Scalar read_value(const at::Tensor& tensor) {
  state.wait_for_everything();
  return on_host(tensor).item();
}

// What at::gru expects of any device but the CPU. Its gates are (reset, update, candidate).
std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& input, const at::Tensor& hidden,
                                            const at::Tensor& state_before,
                                            const std::optional<at::Tensor>& input_bias,
                                            const std::optional<at::Tensor>& hidden_bias) {
  const auto x = input.add(*input_bias).chunk(3, 1);
  const auto h = hidden.add(*hidden_bias).chunk(3, 1);
  const at::Tensor candidate = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {candidate.add(x[1].add(h[1]).sigmoid().mul(state_before.sub(candidate))), at::Tensor()};
}

// The same for at::lstm: (input, forget, candidate, output).
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(
    const at::Tensor& input, const at::Tensor& hidden, const at::Tensor& carried,
    const std::optional<at::Tensor>& input_bias, const std::optional<at::Tensor>& hidden_bias) {
  const auto gates = input.add(hidden).add(*input_bias).add(*hidden_bias).chunk(4, 1);
  const at::Tensor next =
      gates[1].sigmoid().mul(carried).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next, at::Tensor()};
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto check = [&](const at::Tensor& tensor) {
    // As on a GPU, a CPU tensor with no axes passes for a number.
    TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0,
                "stand-in: ", op.schema().name(), " mixes the device's tensors with the CPU's");
  };
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor()) check(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), check);
  }
  const bool was_emulating = std::exchange(state.emulating, true);
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  state.emulating = was_emulating;
  ++state.queued;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", read_value);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view", at::native::view);
  // These would otherwise be taken apart, and end in operations that only a back end can supply.
  for (const char* name :
       {"convolution", "convolution_backward", "native_group_norm", "native_layer_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_thnn_fused_gru_cell", gru_cell);
  library.impl("_thnn_fused_lstm_cell", lstm_cell);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

class StandInAccelerator final : public Accelerator {
 public:
  GpuSurvey survey() const override {
    GpuSurvey found;
    for (int i = 0; i < kCount; ++i)
      found.gpus.push_back({.uuid = "stand-in-" + std::to_string(i)});
    return found;
  }
  c10::Device bind(int index) const override {
    const char* unusable = std::getenv("TEST_UNUSABLE_GPU");
    if (unusable != nullptr && unusable == std::to_string(index))
      throw bad_input("gpu:{} (a stand-in) cannot be used", index);
    return stand_in_device(index);
  }
  std::unique_ptr<DeviceMemory> memory(c10::Device) const override {
    return std::make_unique<StandInMemory>();
  }
};

}  // namespace

c10::Device stand_in_device(int index) {
  static std::once_flag registered;
  std::call_once(registered, [] {
    c10::register_privateuse1_backend("standin");
    c10::SetAllocator(kType, &device_memory());
    at::RegisterPrivateUse1HooksInterface(new Hooks);
  });
  state.index = static_cast<c10::DeviceIndex>(index);
  return {kType, state.index};
}

int64_t stand_in_host_waits() {
  return state.host_waits;
}

std::unique_ptr<Accelerator> make_stand_in_accelerator() {
  return std::make_unique<StandInAccelerator>();
}

}  // namespace abreast::testing
