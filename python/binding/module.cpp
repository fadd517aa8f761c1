// abreast._engine, and the errors that cross it. python/abreast/_engine.pyi lists what it has.

#include "agent/run/outer_options.h"
#include "agent/supervisor/signals.h"
#include "object_log.h"
#include "runtime/device/gpu_errors.h"
#include "runtime/memory/arena.h"
#include "train/loops/program_worker.h"

namespace abreast::engine::python {
namespace {

py::object errors(const char* function) {
  return py::module_::import("abreast.errors").attr(function);
}

void set_error(const py::object& error) {
  PyErr_SetObject(py::type::of(error).ptr(), error.ptr());
}

void raise(Failure failure, const std::string& message, const std::string& hint) {
  remember_current_exception();
  set_error(errors("from_engine")(static_cast<int>(failure), py::bytes(message), py::bytes(hint)));
}

void translate(std::exception_ptr exception) {
  try {
    std::rethrow_exception(std::move(exception));
  } catch (const Error& error) {
    raise(error.failure(), error.what(), error.hint());
  } catch (const c10::OutOfMemoryError& error) {
    raise(Failure::memory, error.what(), "");
  } catch (const c10::AcceleratorError& error) {
    raise(Failure::internal, error.what(), "");
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const Interrupted& interrupted) {
    set_error(errors("interruption")(interrupted.signal(), interrupted.what()));
  }
}

}  // namespace

void throw_if_engines(py::handle exception) {
  const auto text = py::str(exception).cast<std::string>();
  rethrow_if_remembered(text);
  if (const std::optional<std::string> problem = gpu_memory_problem(text))
    throw OutOfMemory(*problem);
  const py::object known = errors("for_engine")(exception);
  if (known.is_none()) return;
  const auto [status, message, hint] = known.cast<std::tuple<int, std::string, std::string>>();
  if (static_cast<Failure>(status) == Failure::memory) throw OutOfMemory(message);
  throw Error(static_cast<Failure>(status), "{}", message).with_hint(hint);
}

void bind_errors(py::module_& module) {
  py::register_local_exception_translator(translate);
  module.def("raise_if_engines", throw_if_engines);
  module.def("fail", [](py::handle exception, const std::string& traceback) {
    try {
      throw_if_engines(exception);
      throw Error(Failure::user, "{}", traceback);
    } catch (const std::exception&) {
      ProgramWorker::join()->fail();
    }
  });
}

}  // namespace abreast::engine::python

PYBIND11_MODULE(_engine, module) {
  abreast::engine::python::bind_errors(module);
  abreast::engine::python::bind_supervisor(module);
  abreast::engine::python::bind_object_log(module);
  abreast::engine::python::bind_models(module);
  abreast::engine::python::bind_worker(module);
  abreast::engine::python::bind_sharding(module);
}
