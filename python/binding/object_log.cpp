#include "object_log.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <span>

#include "runtime/sharding/sharded_tensor.h"
#include "train/model/model_spec.h"

namespace abreast::engine::python {
namespace {

constexpr Py_ssize_t kLongestInRoot = 1 << 14;  // an optimizer has an entry for each parameter
constexpr Py_ssize_t kLongestInScope = 64;
constexpr Py_ssize_t kLongestSeries = 1 << 20;
constexpr int kDeepest = 40;
constexpr size_t kMostItems = 1 << 18;
constexpr size_t kLightBytes = 16 << 10;

py::object borrowed(PyObject* object) {
  return py::reinterpret_borrow<py::object>(object);
}

// Of a list or a tuple.
std::span<PyObject*> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

bool is_scalar(PyObject* object) {
  return PyUnicode_Check(object) || PyLong_Check(object) || object == Py_None ||
         PyFloat_CheckExact(object) || PyBytes_Check(object);
}

bool is_constant(PyObject* object) {
  return is_scalar(object) || PyFloat_Check(object) ||
         (PyTuple_Check(object) && std::ranges::all_of(items_of(object), is_constant));
}

}  // namespace

void ObjectLog::record(const py::list& roots, const py::list& scopes, const py::handle& rebound) {
  held_.clear();
  records_.clear();
  items_.clear();
  tensors_.clear();
  iterators_.clear();
  earlier_series_ = std::exchange(series_, {});
  depth_ = 0;
  // The scopes come first, so that nothing else can reach them, and what they hold comes last.
  const auto is_kept = [&](PyObject* name, PyObject* value) {
    return PySet_Contains(rebound.ptr(), name) != 1 || is_light(value);
  };
  for (const py::handle scope : scopes) add_dictionary(scope.ptr(), is_kept);
  const size_t variables = items_.size();
  longest_ = kLongestInRoot;
  for (const py::handle root : roots) visit(items_.emplace_back(borrowed(root.ptr())).ptr());
  longest_ = kLongestInScope;
  visit_items(0, variables);
  earlier_series_.clear();
}

ObjectLog::Kind ObjectLog::kind_of(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  if (const auto known = kinds_.find(type); known != kinds_.end()) return known->second.second;
  const auto kind = kind_of_(py::handle(object)).cast<Kind>();
  kinds_[type] = {borrowed(reinterpret_cast<PyObject*>(type)), kind};
  return kind;
}

bool ObjectLog::is_light(PyObject* object, int depth) {
  if (is_scalar(object) || PyFloat_Check(object)) return true;
  if (at::Tensor tensor; from_python(object, tensor))
    return sharding::is_whole(tensor) && std::cmp_less_equal(tensor.numel(), kLightBytes);
  const py::object values = PyDict_Check(object)
                                ? py::reinterpret_steal<py::object>(PyDict_Values(object))
                                : borrowed(object);
  if (PyList_Check(values.ptr()) || PyTuple_Check(values.ptr())) {
    const std::span items = items_of(values.ptr());
    return depth < 4 && std::ssize(items) <= kLongestInScope &&
           std::ranges::all_of(items, [&](PyObject* item) { return is_light(item, depth + 1); });
  }
  return kind_of(object) == Kind::array && values.attr("nbytes").cast<size_t>() <= kLightBytes;
}

void ObjectLog::visit_items(size_t begin, size_t end) {
  ++depth_;
  for (size_t i = begin; i < end; ++i) visit(items_[i].ptr());
  --depth_;
}

// Each object that is held has a reference in items_, so no other can take its address.
void ObjectLog::hold(PyObject* object) {
  held_.insert(object);
}

void ObjectLog::visit(PyObject* object) {
  if (is_scalar(object) || depth_ > kDeepest || items_.size() > kMostItems || holds(object)) return;
  const size_t begin = items_.size();
  if (PyDict_Check(object)) {
    if (PyDict_GET_SIZE(object) <= longest_) add_dictionary(object, nullptr);
  } else if (PyList_Check(object) || PyTuple_Check(object)) {
    const Py_ssize_t length = PySequence_Fast_GET_SIZE(object);
    if (length > kLongestInScope && PyList_Check(object) && add_series(object)) return;
    if (length <= longest_) add_sequence(object, object);
  } else if (!visit_other(object)) {
    return;
  }
  visit_items(begin, items_.size());
}

// Returns whether to visit the items that it has added.
bool ObjectLog::visit_other(PyObject* object) {
  if (PyFunction_Check(object)) {
    if (PyObject* cells = PyFunction_GET_CLOSURE(object)) items_.push_back(borrowed(cells));
    return true;
  }
  if (PyCell_Check(object)) {
    if (PyObject* value = PyCell_GET(object))
      add_sequence(object, py::make_tuple(borrowed(value)).ptr());
    return true;
  }
  if (at::Tensor tensor; from_python(object, tensor)) {
    if (tensor.layout() != at::kStrided || tensor.is_meta() || !sharding::is_whole(tensor))
      return false;
    // The alias of a gathered tensor has a version counter of its own.
    at::Tensor plain = sharding::whole(tensor, "a step's mark");
    if (!plain.is_same(tensor) && plain.nbytes() > kLightBytes) return false;
    hold(object);
    tensors_.push_back({std::move(plain)});
    return false;
  }
  switch (const Kind kind = kind_of(object)) {
    case Kind::object:
    case Kind::dataset: {
      const py::object attributes = py::handle(object).attr("__dict__");
      if (holds(attributes)) break;
      add_dictionary(attributes.ptr(), nullptr);
      // A dataset's containers and tensors are its samples.
      return kind == Kind::object;
    }
    case Kind::collection:
      if (PyObject_Length(object) <= kLongestInRoot)
        add_sequence(object, py::list(borrowed(object)).ptr());
      break;
    case Kind::array:
      add_array(object);
      break;
    case Kind::iterator:
      hold(object);
      iterators_.push_back(borrowed(object));
      break;
    case Kind::opaque:
      break;
  }
  return true;
}

void ObjectLog::add_dictionary(PyObject* dictionary,
                               const std::function<bool(PyObject*, PyObject*)>& keeps) {
  hold(dictionary);
  const size_t begin = items_.size();
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(dictionary, &place, &key, &value) != 0;) {
    if (keeps && !keeps(key, value)) continue;
    items_.push_back(borrowed(key));
    items_.push_back(borrowed(value));
  }
  records_.push_back({borrowed(dictionary), begin, items_.size()});
}

void ObjectLog::add_sequence(PyObject* container, PyObject* items) {
  hold(container);
  const size_t begin = items_.size();
  for (PyObject* item : items_of(items)) items_.push_back(borrowed(item));
  if (!PyTuple_Check(container)) records_.push_back({borrowed(container), begin, items_.size()});
}

bool ObjectLog::add_series(PyObject* list) {
  const std::span items = items_of(list);
  if (std::ssize(items) > kLongestSeries || !is_constant(items.back())) return false;
  py::list copy;
  if (const auto known = earlier_series_.find(list); known != earlier_series_.end()) {
    const std::span old = items_of(known->second.copy.ptr());
    if (old.size() <= items.size() && std::ranges::equal(old, items.first(old.size())))
      copy = known->second.copy;
  }
  const std::span added = items.subspan(copy.size());
  if (!std::ranges::all_of(added, is_constant)) return false;
  for (PyObject* item : added) copy.append(borrowed(item));
  hold(list);
  series_[list] = {borrowed(list), copy};
  return true;
}

// An array has no version counter, so it is copied or not held at all.
void ObjectLog::add_array(PyObject* array) {
  Py_buffer view{};
  if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE) != 0) {
    PyErr_Clear();  // it is not contiguous
    return;
  }
  if (std::cmp_less_equal(view.len, kLightBytes)) {
    hold(array);
    tensors_.push_back({at::from_blob(view.buf, {view.len}, at::kByte), TensorLog::Care::copy});
  }
  PyBuffer_Release(&view);
}

py::list ObjectLog::contents() const {
  py::list all;
  for (const auto& [container, begin, end] : records_)
    all.append(
        py::make_tuple(container, std::vector(items_.begin() + begin, items_.begin() + end)));
  for (const auto& [address, series] : series_)
    all.append(py::make_tuple(series.list, series.copy));
  return all;
}

void ObjectLog::move_tensors_to(std::vector<TensorLog::Item>& items) {
  std::ranges::move(std::exchange(tensors_, {}), std::back_inserter(items));
}

void bind_object_log(py::module_& module) {
  py::enum_<ObjectLog::Kind>(module, "ObjectKind")
      .value("opaque", ObjectLog::Kind::opaque)
      .value("object", ObjectLog::Kind::object)
      .value("dataset", ObjectLog::Kind::dataset)
      .value("collection", ObjectLog::Kind::collection)
      .value("array", ObjectLog::Kind::array)
      .value("iterator", ObjectLog::Kind::iterator);
  py::class_<ObjectLog>(module, "ObjectLog")
      .def(py::init<py::function>())
      .def("record", &ObjectLog::record)
      .def("contents", &ObjectLog::contents)
      .def("holds", &ObjectLog::holds)
      .def("iterators", &ObjectLog::iterators);
  // `record` is a method of the object that owns the log, and so keeps that alive.
  py::class_<Rewinder>(module, "Rewinder")
      .def(py::init([](ObjectLog& log, const std::function<void()>& record,
                       const std::function<void()>& rewind) {
        const auto add = [&log, record = guarded(record)](std::vector<TensorLog::Item>& items) {
          record();
          log.move_tensors_to(items);
        };
        return Rewinder{add, guarded(rewind)};
      }));
}

}  // namespace abreast::engine::python
