#include "train/layers/products.h"

#include "kernels/matmul.h"
#include "runtime/device/threads.h"

namespace abreast::engine {
namespace {

// With a side below one vector, copying the operands into shape would cost more than the product.
bool suits_our_kernel(const at::Tensor& rows, const at::Tensor& kernel) {
  return rows.is_cpu() && rows.scalar_type() == at::kFloat &&
         kernel.numel() >= kLeastKernelElements &&
         std::min({rows.size(0), kernel.size(0), kernel.size(1)}) >= kernels::kColumnMultiple;
}

template <typename T>
kernels::Rows<T> rows_of(const at::Tensor& matrix, int64_t row, int64_t column) {
  if (!matrix.defined()) return {};
  const int64_t stride = matrix.dim() == 1 ? 0 : matrix.stride(0);
  return {matrix.data_ptr<float>() + row * stride + column, stride};
}

kernels::Strided strided(const at::Tensor& matrix) {
  return {matrix.const_data_ptr<float>(), matrix.stride(0), matrix.stride(1)};
}

// The tensors are contiguous, or the factors the transposes of such. The threads divide the
// result's longer side.
void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& addend,
              const at::Tensor& result) {
  constexpr int64_t kUnit = kernels::kColumnMultiple;
  const bool by_rows = result.size(0) >= result.size(1);
  const int64_t length = result.size(by_rows ? 0 : 1);
  const Parts parts(divide_up(length, kUnit), /*least_size=*/4);
  const at::Tensor scratch =
      left.new_empty({parts.count(), kernels::matmul_scratch_size(right.size(0), right.size(1))});
  parts.run([&](int64_t part, Range units) {
    const Range mine{units.begin * kUnit, std::min(length, units.end * kUnit)};
    const Range rows = by_rows ? mine : Range{0, result.size(0)};
    const Range columns = by_rows ? Range{0, result.size(1)} : mine;
    kernels::matmul({rows.size(), left.size(1), columns.size(), strided(left).from(rows.begin, 0),
                     strided(right).from(0, columns.begin),
                     rows_of<const float>(addend, rows.begin, columns.begin),
                     rows_of<float>(result, rows.begin, columns.begin)},
                    rows_of<float>(scratch, part, 0).data);
  });
}

}  // namespace

at::Tensor linear_forward(const at::Tensor& x, const at::Tensor& kernel, const at::Tensor& bias) {
  if (!suits_our_kernel(x, kernel)) return bias.defined() ? bias.addmm(x, kernel) : x.mm(kernel);
  at::Tensor y = x.new_empty({x.size(0), kernel.size(1)});
  multiply(x.contiguous(), kernel, bias, y);
  return y;
}

void add_kernel_gradient(const at::Tensor& sum, const at::Tensor& x, const at::Tensor& dy) {
  if (suits_our_kernel(x, sum)) {
    multiply(x.contiguous().t(), dy.contiguous(), sum, sum);
  } else if (x.scalar_type() != sum.scalar_type()) {
    sum.add_(x.t().mm(dy));
  } else {
    sum.addmm_(x.t(), dy);
  }
}

at::Tensor product_with_transpose(const at::Tensor& x, const at::Tensor& kernel,
                                  const at::Tensor& bias) {
  return linear_forward(x, kernel.t(), bias);
}

at::Tensor with_rows_of(const at::Tensor& model, const at::Tensor& matrix) {
  Shape shape = model.sizes().vec();
  shape.back() = matrix.size(1);
  return matrix.view(shape);
}

}  // namespace abreast::engine
