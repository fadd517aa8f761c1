// Wraps each of LibTorch's CUDA operators. The real one runs first, as a dry run: it makes its
// checks, allocates its results, and launches its kernels, which do nothing. Then the CPU works out
// the values, on the same memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cudnn/Handle.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAException.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <random>
#include <set>

#include "emulator.h"
#include "twins.h"

namespace emulator {
namespace {

using at::Tensor;
using c10::IValue;
using Names = std::set<std::string>;

// These have no values to work out, or get them by calling others.
bool needs_no_values(const std::string& name) {
  static const Names names{"aten::_cudnn_init_dropout_state",
                           "aten::_cudnn_rnn_flatten_weight",
                           "aten::_efficientzerotensor",
                           "aten::_fused_sdp_choice",
                           "aten::_local_scalar_dense",
                           "aten::_use_cudnn_ctc_loss",
                           "aten::_use_miopen_ctc_loss",
                           "aten::empty",
                           "aten::empty_strided",
                           "aten::is_set_to",
                           "aten::record_stream",
                           "aten::resize_",
                           "aten::set_"};
  return names.contains(name);
}

// These go through cuDNN's graph interface, which asks too much of a card to be emulated.
bool is_cudnn_graph(const std::string& name) {
  static const Names names{"aten::convolution", "aten::convolution_backward",
                           "aten::cudnn_batch_norm", "aten::cudnn_batch_norm_backward"};
  return names.contains(name);
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const at::TensorOptions type(tensor.scalar_type());
  return tensor.numel() == 0
             ? at::empty_strided(tensor.sizes(), tensor.strides(), type)
             : at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), type);
}

// A result that is missing or empty on either side is one that only the other needs.
void store(const IValue& from, const IValue& to) {
  if (from.isList() && to.isList()) {
    for (size_t i = 0; i < std::min(from.toListRef().size(), to.toListRef().size()); ++i)
      store(from.toListRef()[i], to.toListRef()[i]);
  }
  const auto has_values = [](const IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().numel() > 0;
  };
  if (has_values(from) && has_values(to) &&
      from.toTensor().const_data_ptr() != to.toTensor().const_data_ptr()) {
    on_host(to.toTensor()).copy_(from.toTensor().reshape(to.toTensor().sizes()));
  }
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// A copy that is a single cudaMemcpyAsync, and so can be left to that.
bool is_plain_copy(const Tensor& to, const Tensor& from) {
  return to.scalar_type() == from.scalar_type() && to.sizes() == from.sizes() &&
         to.is_contiguous() && from.is_contiguous() && !from.is_conj() && !from.is_neg();
}

class Wrapper final : public c10::OperatorKernel {
 public:
  Wrapper(const c10::OperatorHandle& op, Twin twin, c10::DispatchKey real = c10::DispatchKey::CUDA)
      : real_(op.getComputedKernelForDispatchKey(real)),
        name_(op.schema().name()),
        twin_(twin),
        is_copy_(name_ == "aten::copy_"),
        reads_values_(name_ != "aten::index" && (op.hasTag(at::Tag::dynamic_output_shape) ||
                                                 op.hasTag(at::Tag::data_dependent_output))),
        has_dry_run_(!reads_values_ && !is_cudnn_graph(name_)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto count = std::ssize(op.schema().arguments());
    Values arguments(stack->end() - count, stack->end());
    if ((DryRun::is_on() && has_dry_run_) ||
        (is_copy_ && is_plain_copy(arguments[0].toTensor(), arguments[1].toTensor()))) {
      real_.callBoxed(op, keys, stack);
      return;
    }
    const std::optional<at::Device> card = card_of(arguments);
    std::optional<uint64_t> seed;
    if (card && op.hasTag(at::Tag::nondeterministic_seeded) && !is_capturing())
      seed = take_seed(*card, arguments);
    if (!has_dry_run_) {
      stack->resize(stack->size() - count);
      run_on_cpu_alone(op, arguments, card.value(), *stack);
      return;
    }
    {
      const DryRun dry;
      real_.callBoxed(op, keys, stack);
    }
    fill_in(op, arguments, seed, {stack->end() - std::ssize(op.schema().returns()), stack->end()});
  }

 private:
  // A graph must not keep the tensors alive, just as a real one does not.
  void fill_in(const c10::OperatorHandle& op, Values arguments, std::optional<uint64_t> seed,
               Values results) const {
    for (Values* values : {&arguments, &results}) {
      for (IValue& value : *values) value = is_capturing() ? map_tensors(value, on_host) : value;
    }
    do_or_record([=, this] {
      for (size_t i = 0; const IValue& result : on_cpu(op, arguments, seed))
        store(result, results[i++]);
    });
  }

  std::optional<at::Device> card_of(const Values& arguments) const {
    std::optional<at::Device> card;
    const auto check = [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) return tensor;
      if (card && *card != tensor.device() && !is_copy_) {
        const std::string message =
            c10::str("wrong card: ", name_, " has tensors on ", *card, " and ", tensor.device());
        report_violation(message);
        TORCH_CHECK(false, message);
      }
      card = tensor.device();
      return tensor;
    };
    for (const IValue& argument : arguments) map_tensors(argument, check);
    return card;
  }

  // From the state of the card's generator, which moves on. It leaves the arguments with none.
  static uint64_t take_seed(at::Device card, Values& arguments) {
    at::Generator generator = at::globalContext().defaultGenerator(card);
    for (IValue& argument : arguments) {
      if (argument.isGenerator()) generator = std::exchange(argument, IValue()).toGenerator();
    }
    const uint64_t offset = generator.get_offset();
    generator.set_offset(offset + 4);
    return std::mt19937_64(std::mt19937_64(generator.current_seed())() + offset)();
  }

  // It counts as one launch, and as a wait if the host needs its values.
  void run_on_cpu_alone(const c10::OperatorHandle& op, const Values& arguments, at::Device card,
                        torch::jit::Stack& stack) const {
    const c10::DeviceGuard on_card(card);
    for (const IValue& argument : reads_values_ ? Values() : arguments) {
      map_tensors(argument, [&](const Tensor& tensor) {
        TORCH_CHECK(tensor.is_cuda(), name_, ": Expected all tensors to be on the same device");
        return tensor;
      });
    }
    if (!reads_values_) at::native::getCudnnHandle();
    launch_kernel();
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    if (reads_values_) wait_for_card();
    const auto to_card = [&](const Tensor& tensor) {
      Tensor placed = at::empty_like(tensor, tensor.options().device(card));
      on_host(placed).copy_(tensor);
      return placed;
    };
    Values results = on_cpu(op, arguments, {});
    for (IValue& result : results) stack.push_back(result = map_tensors(result, to_card));
    if (is_capturing()) fill_in(op, arguments, {}, results);
  }

  Values on_cpu(const c10::OperatorHandle& op, const Values& arguments,
                std::optional<uint64_t> seed) const {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const std::vector<c10::Argument>& declared = op.schema().arguments();
    Values given;
    for (const IValue& argument : arguments)
      given.push_back(for_cpu(argument, declared[given.size()]));

    // What the operator draws must leave the program's own generator as it was.
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const Tensor state = seed || twin_ != nullptr ? generator.get_state() : Tensor();
    const auto restore = c10::make_scope_exit([&] {
      if (state.defined()) generator.set_state(state);
    });
    if (seed) generator.set_current_seed(*seed);

    Values results = given;
    if (twin_ != nullptr) {
      results = twin_(given);
    } else {
      op.callBoxed(&results);
    }
    for (size_t i = 0; i < declared.size(); ++i) {
      if (is_written(declared[i])) store(given[i], arguments[i]);
    }
    return results;
  }

  IValue for_cpu(const IValue& argument, const c10::Argument& declared) const {
    if (argument.isDevice()) return at::Device(at::kCPU);
    if (is_copy_ || !has_dry_run_) return map_tensors(argument, on_host);
    if (declared.name() == "half_to_float") return false;
    const bool is_type = argument.isInt() && declared.name().ends_with("dtype");
    if (is_type && at::isReducedFloatingType(argument.toScalarType())) return at::kFloat;
    return map_tensors(argument, [](const Tensor& tensor) { return widened(on_host(tensor)); });
  }

  c10::SafeKernelFunction real_;
  std::string name_;
  Twin twin_;
  bool is_copy_;
  bool reads_values_;  // on the host, so that its own code cannot run without them
  bool has_dry_run_;
};

bool needs_wrapper(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || needs_no_values(schema.name())) return false;
  const bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr &&
                       !is_written(schema.returns()[0]);
  // These have one kernel for all devices, which reaches CUDA without the dispatcher.
  const bool goes_direct = schema.overload_name().empty() &&
                           (schema.name() == "aten::copy_" || is_cudnn_graph(schema.name()));
  return !is_view && (goes_direct || op.hasKernelForDispatchKey(c10::DispatchKey::CUDA));
}

// The engine defines its own operator later, with its kernel for GPUs as the default one. So any
// other kind of device leads to that kernel.
void run_engine_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  static auto* const wrapper = new Wrapper(op, nullptr, c10::DispatchKey::HIP);
  (*wrapper)(op, keys, stack);
}

[[gnu::constructor]] void install() {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning& /*that_a_kernel_is_replaced*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  Twins twins = recurrent_twins();
  twins.merge(other_twins());
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !needs_wrapper(*op)) continue;
    library->impl(
        c10::toString(name).c_str(),
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op, twins[name.name])));
  }
  static auto* const engine = new torch::Library(torch::Library::IMPL, "abreast",
                                                 c10::DispatchKey::CUDA, __FILE__, __LINE__);
  engine->impl("hashed_bits", torch::CppFunction::makeFromBoxedFunction<run_engine_operator>());
  // The fused kinds of attention have no twins, so it takes the plain way.
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
  at::globalContext().setSDPUseCuDNN(false);
}

}  // namespace
}  // namespace emulator
