#include "runtime/sharding/pieces.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>

#include <mutex>

#include "runtime/sharding/pool.h"

namespace abreast::engine::sharding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The matrix as it lies in memory.
at::Tensor stored(const at::Tensor& weight) {
  return weight.is_contiguous() ? weight : weight.t();
}

// `copies` of a piece must fit in the room for one.
std::vector<Range> pieces_of(const at::Tensor& weight, int64_t copies = 1) {
  const int64_t rows = stored(weight).size(0);
  const int64_t most = PooledStorage::of(weight)->pool().options().piece_bytes;
  const int64_t count =
      std::min(rows, divide_up(static_cast<int64_t>(weight.nbytes()) * copies, most));
  std::vector<Range> pieces(count);
  for (int64_t index = 0; index < count; ++index) pieces[index] = even_part(rows, count, index);
  return pieces;
}

at::Tensor along(const at::Tensor& tensor, int64_t axis, Range piece) {
  return tensor.narrow(axis, piece.begin, piece.size());
}

// `make` gives the gradient of some rows of the stored matrix.
template <typename Make>
at::Tensor gradient_in_pieces(const at::Tensor& weight, const Make& make) {
  at::Tensor gradient = pooled_zeros_like(weight, weight.scalar_type());
  PooledStorage& storage = *PooledStorage::of(weight);
  if (storage.pool().options().group == nullptr)
    storage.pool().gradients_in_pieces.insert(storage.source().number());
  // The rank that holds a piece receives a term of its gradient from each of the others.
  for (const Range piece : pieces_of(weight, std::ssize(storage.layout()->ranges)))
    accumulate(along(stored(gradient), 0, piece), make(piece));
  return gradient;
}

struct PiecewiseProduct final : torch::autograd::Function<PiecewiseProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight) {
    context->save_for_backward({x, weight});
    return x.mm(weight);
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) try {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor& dy = given[0];
    const at::Tensor dx = context->needs_input_grad(0) ? dy.mm(weight.t()) : at::Tensor();
    if (!context->needs_input_grad(1)) return {dx, at::Tensor()};
    if (c10::GradMode::is_enabled()) return {dx, x.t().mm(dy)};
    return {dx, gradient_in_pieces(weight, [&](Range piece) {
              return weight.is_contiguous() ? along(x, 1, piece).t().mm(dy)
                                            : along(dy, 1, piece).t().mm(x);
            })};
  } catch (const Error&) {
    remember_current_exception();
    throw;
  }
};

struct PiecewiseEmbedding final : torch::autograd::Function<PiecewiseEmbedding> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& table,
                            const at::Tensor& indices, int64_t padding, bool scales) {
    context->save_for_backward({indices});
    context->saved_data["table"] = table.variable_data();  // which may be written to meanwhile
    context->saved_data["padding"] = padding;
    context->saved_data["scales"] = scales;
    return at::embedding(table, indices);
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) try {
    const at::Tensor indices = context->get_saved_variables()[0];
    const at::Tensor table = context->saved_data["table"].toTensor();
    const int64_t padding = context->saved_data["padding"].toInt();
    const bool scales = context->saved_data["scales"].toBool();
    variable_list gradients(4);
    if (c10::GradMode::is_enabled()) {
      gradients[0] =
          at::embedding_dense_backward(given[0], indices, table.size(0), padding, scales);
      return gradients;
    }
    // The indices of other pieces go to one more row, which is treated as padding.
    gradients[0] = gradient_in_pieces(table, [&](Range piece) {
      const at::Tensor is_other =
          indices.lt(piece.begin).logical_or(indices.ge(piece.end)).logical_or(indices.eq(padding));
      const at::Tensor own = indices.sub(piece.begin).masked_fill(is_other, piece.size());
      return at::embedding_dense_backward(given[0], own, piece.size() + 1, piece.size(), scales)
          .narrow(0, 0, piece.size());
    });
    return gradients;
  } catch (const Error&) {
    remember_current_exception();
    throw;
  }
};

using Arguments = std::span<const c10::IValue>;

// The result is undefined if LibTorch's own derivative must serve.
at::Tensor apply_in_pieces(const std::string& name, Arguments given) {
  const auto tensor = [&](size_t index) { return given[index].toTensor(); };
  const auto learns = [&](size_t index) {
    return tensor(index).requires_grad() && is_used_in_pieces(tensor(index));
  };
  if (name == "aten::mm" && learns(1)) return PiecewiseProduct::apply(tensor(0), tensor(1));
  if (name == "aten::addmm" && learns(2) && given[3].toScalar().equal(1) &&
      given[4].toScalar().equal(1)) {
    return PiecewiseProduct::apply(tensor(1), tensor(2)).add(tensor(0));
  }
  if (name == "aten::embedding" && learns(0) && tensor(0).is_contiguous())
    return PiecewiseEmbedding::apply(tensor(0), tensor(1), given[2].toInt(), given[3].toBool());
  return {};
}

class PiecewiseKernel final : public c10::OperatorKernel {
 public:
  explicit PiecewiseKernel(c10::SafeKernelFunction original) : original_(std::move(original)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const at::Tensor result =
        keys.has(kKey) && c10::GradMode::is_enabled()
            ? apply_in_pieces(op.schema().name(), std::span(*stack).last(count))
            : at::Tensor();
    if (!result.defined()) {
      original_.callBoxed(op, keys, stack);
      return;
    }
    torch::jit::drop(*stack, count);
    stack->emplace_back(result);
  }

 private:
  c10::SafeKernelFunction original_;
};

}  // namespace

bool is_used_in_pieces(const at::Tensor& weight) {
  return covers_storage(weight) && weight.dim() == 2 &&
         std::cmp_greater(weight.nbytes(), PooledStorage::of(weight)->pool().options().piece_bytes);
}

at::Tensor product_in_pieces(const at::Tensor& x, const at::Tensor& weight) {
  std::vector<at::Tensor> columns;
  at::Tensor sum;
  for (const Range piece : pieces_of(weight)) {
    const at::Tensor rows = gathered(along(stored(weight), 0, piece), "mm");
    if (!weight.is_contiguous()) {
      columns.push_back(x.mm(rows.t()));
      continue;
    }
    const at::Tensor term = along(x, 1, piece).mm(rows);
    sum = sum.defined() ? sum.add(term) : term.to(wide_type(x.scalar_type()));
  }
  return sum.defined() ? sum.to(x.scalar_type()) : at::cat(columns, 1);
}

at::Tensor embedding_in_pieces(const at::Tensor& table, const at::Tensor& indices) {
  at::Tensor result;
  for (const Range piece : pieces_of(table)) {
    // An index outside the table is left so, for LibTorch to refuse.
    at::Tensor own = indices.sub(piece.begin);
    if (piece.begin > 0) own = own.clamp_min(0);
    if (piece.end < table.size(0)) own = own.clamp_max(piece.size() - 1);
    const at::Tensor found = at::embedding(gathered(along(table, 0, piece), "embedding"), own);
    result =
        result.defined() ? at::where(indices.ge(piece.begin).unsqueeze(-1), found, result) : found;
  }
  return result;
}

void install_piecewise_gradients() {
  static std::once_flag once;
  std::call_once(once, [] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const char* name : {"aten::addmm", "aten::embedding", "aten::mm"}) {
      const c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name, "");
      for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
        auto kernel = c10::KernelFunction::makeFromBoxedFunctor(
            std::make_unique<PiecewiseKernel>(op.getComputedKernelForDispatchKey(key)));
        new c10::RegistrationHandleRAII(dispatcher.registerImpl(  // for good
            op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "Abreast"));
      }
    }
  });
}

}  // namespace abreast::engine::sharding
