#include "runtime/sharding/dispatch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_set>

#include "runtime/sharding/local_call.h"
#include "runtime/sharding/operands.h"
#include "runtime/sharding/pooled_storage.h"

namespace abreast::engine::sharding {
namespace {

using Key = c10::DispatchKey;

struct Lead {
  size_t argument;
  const at::Tensor* tensor;
  Placement placement;
};

struct Survey {
  // The operands whose rows the others might follow, with the one that saves most gathers first.
  c10::SmallVector<Lead, 3> leads;
  PartitionPtr partial;
  Pool* pool = nullptr;  // of any operand that is pooled
  bool is_all_whole = true;
  size_t first = 0;  // of the arguments that are not plain
  const at::Tensor* tensor = nullptr;
};

Survey survey(std::span<const c10::IValue> arguments) {
  Survey found;
  for (size_t i = 0; i < arguments.size(); ++i) {
    visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
      const ShardedStorage* storage = ShardedStorage::of(tensor);
      if (storage == nullptr) {
        if (const PooledStorage* pooled = PooledStorage::of(tensor)) found.pool = &pooled->pool();
        return;
      }
      found.is_all_whole &= storage->is_whole();
      if (found.tensor == nullptr) std::tie(found.first, found.tensor) = std::pair(i, &tensor);
      if (storage->state() == ShardedStorage::State::partial) found.partial = storage->partition();
      std::optional<Placement> placement = placement_of(tensor);
      if (!placement) return;
      found.leads.push_back({i, &tensor, std::move(*placement)});
      // State that is carried from batch to batch moves to the new shares.
      const Lead& best = found.leads.front();
      const Partition& partition = *storage->partition();
      const bool is_better = is_whole(*best.tensor) != storage->is_whole()
                                 ? !storage->is_whole()
                                 : partition.is_newer_than(*best.placement.partition);
      if (is_better) std::swap(found.leads.front(), found.leads.back());
    });
  }
  return found;
}

void run_operator(const Operator& op, torch::jit::Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::FunctionSchema& schema = op.handle.schema();
  const auto arguments = std::span(stack).last(schema.arguments().size());
  const Survey found = survey(arguments);
  if (found.pool != nullptr) {
    run_pooled(op, *found.pool, stack);
    return;
  }
  const std::optional<Placement> placement =
      found.leads.empty() ? std::nullopt : std::optional(found.leads.front().placement);
  if (found.is_all_whole && !op.rules.is_costly) {
    run_whole(op, placement, stack);
    return;
  }
  if (op.rules.decompose && found.tensor != nullptr) {
    const OpCall call{schema, arguments, found.first, *found.tensor, placement_of(*found.tensor)};
    if (std::optional<Results> results = op.rules.decompose(call)) {
      torch::jit::drop(stack, arguments.size());
      std::ranges::move(*results, std::back_inserter(stack));
      return;
    }
  }
  if (found.partial && found.leads.empty() &&
      (found.partial->mesh().defers_sums || is_in_backward()) &&
      run_on_terms(op, found.partial, stack)) {
    return;
  }
  for (const Lead& lead : op.rules.split ? std::span(found.leads) : std::span<const Lead>()) {
    const std::optional<Split> split =
        op.rules.split({schema, arguments, lead.argument, *lead.tensor, lead.placement});
    if (split && run_on_rows(op, lead.placement, *split, stack)) return;
  }
  run_whole(op, placement, stack);
}

class ShardedKernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) try {
    std::call_once(once_, [&] { operator_.emplace(op); });
    run_operator(*operator_, *stack);
  } catch (const Error&) {
    remember_current_exception();
    throw;
  }

 private:
  std::once_flag once_;
  std::optional<Operator> operator_;
};

// The sparse keys come before ours, and their kernels would read a dense operand's memory.
class SparseKernel final : public c10::OperatorKernel {
 public:
  explicit SparseKernel(c10::SafeKernelFunction original) : original_(std::move(original)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (!keys.has(kKey)) {
      original_.callBoxed(op, keys, stack);
    } else if (Pool* pool = survey(std::span(*stack).last(op.schema().arguments().size())).pool) {
      run_pooled(Operator(op), *pool, *stack);
    } else {
      run_whole(Operator(op), std::nullopt, *stack);
    }
  }

 private:
  c10::SafeKernelFunction original_;
};

// These touch only a tensor's sizes and strides, so LibTorch's own kernels are right.
bool is_view(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::resize_" || name == "aten::resize_as_" || name == "aten::set_") return false;
  static const std::unordered_set<std::string> unannotated{"aten::_unsafe_view",
                                                           "aten::unsafe_split",
                                                           "aten::unsafe_split_with_sizes",
                                                           "aten::is_same_size",
                                                           "aten::is_set_to",
                                                           "aten::_has_same_storage_numel",
                                                           "aten::record_stream",
                                                           "aten::_assert_tensor_metadata",
                                                           "aten::_fused_sdp_choice"};
  if (unannotated.contains(name) || op.hasTag(at::Tag::inplace_view))
    return std::ranges::none_of(schema.arguments(), &c10::Argument::is_out);
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns().front().alias_info();
  return name.starts_with("aten::") && !name.starts_with("aten::_nested") && alias != nullptr &&
         !alias->isWrite();
}

bool takes_several_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::count_if(schema.arguments(), [](const c10::Argument& argument) {
           return argument.type()->kind() == c10::TypeKind::TensorType;
         }) > 1;
}

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// Under a back end's key, such as ours, a CompositeExplicitAutograd kernel wins over a fallback. So
// each operator is given a kernel of its own.
void install(const c10::OperatorHandle& op) {
  const auto add = [&](Key key, c10::KernelFunction kernel) {
    new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(  // for good
        op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "Abreast"));
  };
  if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
      !op.hasKernelForDispatchKey(Key::CPU)) {
    return;
  }
  if (is_view(op)) {
    add(kKey, c10::KernelFunction::makeFallthrough());
    return;
  }
  add(kKey, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<ShardedKernel>()));
  for (const Key key : {Key::SparseCPU, Key::SparseCUDA, Key::SparseCsrCPU, Key::SparseCsrCUDA}) {
    if (!op.hasKernelForDispatchKey(key) || !takes_several_tensors(op.schema())) continue;
    add(key, c10::KernelFunction::makeFromBoxedFunctor(
                 std::make_unique<SparseKernel>(op.getComputedKernelForDispatchKey(key))));
  }
}

void run_unknown(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                 torch::jit::Stack* stack) {
  run_operator(Operator(op), *stack);
}

}  // namespace

void install_new_kernels() {
  static std::mutex mutex;
  static std::unordered_set<c10::OperatorName> known;
  const std::scoped_lock lock(mutex);
  IgnoreWarnings overriding;
  const c10::WarningUtils::WarningHandlerGuard quiet(&overriding);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (known.contains(name)) continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && known.insert(name).second) install(*op);
  }
}

void install_kernels() {
  static std::once_flag once;
  std::call_once(once, [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&run_unknown>());
    install_new_kernels();
  });
}

}  // namespace abreast::engine::sharding
