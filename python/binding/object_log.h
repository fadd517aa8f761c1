#pragma once

#include <c10/util/flat_hash_map.h>

#include <unordered_map>

#include "binding.h"
#include "runtime/device/tensor_log.h"

namespace abreast::engine::python {

// Notes what is in each container and object that some roots reach, so that a step can be undone.
// It runs at every step, so it copies only references, and passes over long containers. That is
// safe, because whoever undoes a step asks whether it holds all that has changed.
class ObjectLog {
 public:
  // How to treat the objects of a type that is no dictionary, list, tuple or tensor.
  enum class Kind { opaque, object, dataset, collection, array, iterator };

  explicit ObjectLog(py::function kind_of) : kind_of_(std::move(kind_of)) {}

  // The roots are walked further than the scopes, which are dictionaries of variables. A variable
  // whose name is in `rebound` is left out unless it is small, so that its memory can be freed.
  void record(const py::list& roots, const py::list& scopes, const py::handle& rebound);

  // Each container, with its items then: for a dictionary its keys and values in turn.
  py::list contents() const;
  bool holds(const py::handle& object) const { return held_.count(object.ptr()) > 0; }
  const std::vector<py::object>& iterators() const { return iterators_; }
  // The tensors' values are a TensorLog's to keep.
  void move_tensors_to(std::vector<TensorLog::Item>& items);

 private:
  struct Record {
    py::object container;
    size_t begin = 0;  // in items_
    size_t end = 0;
  };
  // A long list of values that cannot change, such as one of losses. It mostly grows, so its copy
  // is kept from step to step.
  struct Series {
    py::object list;
    py::list copy;
  };

  Kind kind_of(PyObject* object);
  bool is_light(PyObject* object, int depth = 0);
  void visit(PyObject* object);
  bool visit_other(PyObject* object);
  void visit_items(size_t begin, size_t end);
  void hold(PyObject* object);
  void add_dictionary(PyObject* dictionary, const std::function<bool(PyObject*, PyObject*)>& keeps);
  void add_sequence(PyObject* container, PyObject* items);
  bool add_series(PyObject* list);
  void add_array(PyObject* array);

  py::function kind_of_;
  ska::flat_hash_map<PyTypeObject*, std::pair<py::object, Kind>> kinds_;
  Py_ssize_t longest_ = 0;  // container that is walked
  int depth_ = 0;
  ska::flat_hash_set<PyObject*> held_;
  std::vector<Record> records_;
  std::vector<py::object> items_;
  std::unordered_map<PyObject*, Series> series_;
  std::unordered_map<PyObject*, Series> earlier_series_;
  std::vector<TensorLog::Item> tensors_;
  std::vector<py::object> iterators_;
};

void bind_object_log(py::module_& module);

}  // namespace abreast::engine::python
