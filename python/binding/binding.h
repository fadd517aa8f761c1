#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "runtime/executor/operation.h"

namespace abreast::engine::python {

namespace py = pybind11;

// None stands for an undefined tensor.
bool from_python(py::handle object, at::Tensor& tensor);
py::handle to_python(const at::Tensor& tensor);

// Throws what a Python exception stands for, if it is one of the engine's.
void throw_if_engines(py::handle exception);

// The engine must know a lack of memory, and its own errors, when they come back through Python.
template <typename Result, typename... Arguments>
std::function<Result(Arguments...)> guarded(std::function<Result(Arguments...)> function) {
  if (!function) return {};
  return [function = std::move(function)](Arguments... arguments) -> Result {
    try {
      return function(std::forward<Arguments>(arguments)...);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire held;
      throw_if_engines(error.value());
      throw;
    }
  };
}

using Released = py::call_guard<py::gil_scoped_release>;

void bind_errors(py::module_& module);
void bind_supervisor(py::module_& module);
void bind_models(py::module_& module);
void bind_sharding(py::module_& module);
void bind_worker(py::module_& module);

}  // namespace abreast::engine::python

// PyTorch's own caster comes with a header that takes far longer to compile.
template <>
struct pybind11::detail::type_caster<at::Tensor> {
  PYBIND11_TYPE_CASTER(at::Tensor, const_name("torch.Tensor"));

  bool load(handle object, bool /*converts*/) {
    return abreast::engine::python::from_python(object, value);
  }
  static handle cast(const at::Tensor& tensor, return_value_policy /*policy*/, handle /*parent*/) {
    return abreast::engine::python::to_python(tensor);
  }
};
