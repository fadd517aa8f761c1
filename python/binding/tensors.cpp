#include <torch/csrc/autograd/python_variable.h>

// As in binding.h, which cannot be included beside PyTorch's caster.
namespace abreast::engine::python {

bool from_python(pybind11::handle object, at::Tensor& tensor) {
  if (!object.is_none() && !THPVariable_Check(object.ptr())) return false;
  tensor = object.is_none() ? at::Tensor() : THPVariable_Unpack(object.ptr());
  return true;
}

pybind11::handle to_python(const at::Tensor& tensor) {
  return THPVariable_Wrap(tensor);
}

}  // namespace abreast::engine::python
