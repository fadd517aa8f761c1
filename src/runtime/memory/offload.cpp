#include "runtime/memory/offload.h"

#include <ATen/ops/empty.h>

namespace abreast::engine {
namespace {

constexpr const char* kName = "the batch's activations, in TMPDIR";

}  // namespace

OffloadFile::Handle OffloadFile::write(const at::Tensor& tensor) {
  const at::Tensor host = tensor.cpu().contiguous();
  write_at(file_.get(), end_, {static_cast<const char*>(host.const_data_ptr()), host.nbytes()},
           kName);
  return {std::exchange(end_, end_ + static_cast<int64_t>(host.nbytes())), tensor.sizes().vec(),
          tensor.options()};
}

at::Tensor OffloadFile::read(const Handle& handle) const {
  const at::Tensor host = at::empty(handle.shape, handle.options.device(at::kCPU));
  read_at(file_.get(), handle.offset, {static_cast<char*>(host.data_ptr()), host.nbytes()}, kName);
  return host.to(handle.options.device());
}

}  // namespace abreast::engine
