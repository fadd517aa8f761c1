// How Python makes sharded tensors, and takes them apart.

#include <ATen/core/dispatch/Dispatcher.h>

#include "binding.h"
#include "runtime/sharding/batch_scope.h"
#include "runtime/sharding/dispatch.h"
#include "runtime/sharding/host_copy.h"
#include "runtime/sharding/pooled_tensor.h"
#include "runtime/sharding/rule.h"
#include "runtime/sharding/work_meter.h"
#include "train/loops/program_worker.h"
#include "train/modules/rows.h"

namespace abreast::engine::python {
namespace {

using Shares = std::vector<int64_t>;

// The tensors of one batch share one partition, which is quicker to compare.
Tensors from_rows(const Tensors& rows, const std::vector<int64_t>& axes, const Shares& shares,
                  const std::vector<Shape>& strides) {
  const sharding::PartitionPtr partition = ProgramWorker::join()->partition(shares);
  Tensors batch;
  for (size_t i = 0; i < rows.size(); ++i)
    batch.push_back(sharding::from_local(rows[i], {partition, axes[i]}, strides[i]));
  return batch;
}

// A `with` block in which layers leave plain tensors undivided.
struct UndividedScope {
  std::optional<sharding::BatchScope> scope;
};

// A `with` block that meters the work within it.
struct MeteredScope {
  Division division{.steps = 1};
  std::optional<sharding::WorkMeter> meter;
};

void bind_pooling(py::module_& module) {
  using sharding::PooledStorage;
  module.def("is_pooled", sharding::is_pooled);
  module.def("covers_storage", sharding::covers_storage);
  module.def("pooled_number", [](const at::Tensor& x) { return PooledStorage::of(x)->number(); });
  module.def(
      "copy_storage_to_host",
      [](const at::Tensor& x) { return sharding::map_host_copy(*PooledStorage::of(x)); },
      Released());
  module.def("view_of_copy", [](const at::Tensor& x, const at::Tensor& copy) {
    return sharding::view_of_copy(x, copy);
  });
  module.def(
      "lend",
      [](const at::Tensor& x) { return sharding::view_of_copy(x, PooledStorage::of(x)->lend()); },
      Released());
  // Libraries tell storages apart by their addresses, and must not cause a gather by that.
  module.def("storage_address", [](uintptr_t handle) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto& storage = static_cast<PooledStorage&>(*reinterpret_cast<c10::StorageImpl*>(handle));
    return storage.is_lent() ? reinterpret_cast<uintptr_t>(storage.data()) : handle;
  });
}

}  // namespace

void bind_sharding(py::module_& module) {
  bind_pooling(module);
  module.def("from_rows", from_rows, Released());
  module.def("first_shares", [](int64_t size) {
    ProgramWorker& program = *ProgramWorker::join();
    std::vector<double> weights = program.job().devices.shares;
    if (weights.size() != program.worker().active.size())
      weights.assign(program.worker().active.size(), 1);
    return apportion(size, weights);
  });
  module.def("is_sharded", [](const at::Tensor& x) { return x.key_set().has(sharding::kKey); });
  module.def("is_whole", sharding::is_whole);
  module.def("sharded_axis", [](const at::Tensor& tensor) {
    const std::optional<sharding::Placement> placement = sharding::placement_of(tensor);
    return placement ? std::optional(placement->axis) : std::nullopt;
  });
  module.def("shard_sizes", [](const at::Tensor& tensor) {
    const sharding::Placement placement = sharding::placement_of(tensor).value();
    Shares sizes;
    for (const Range rows : placement.partition->rows())
      sizes.push_back(placement.size_for(rows.size()));
    return sizes;
  });
  module.def("whole", sharding::whole, Released());
  module.def("gather_differentiably", sharding::gather_differentiably, Released());
  module.def(
      "make_whole_together",
      [](const Tensors& tensors, bool only_what_fits) {
        // A gather needs thrice its result for a moment, and workers may share their memory.
        const Worker& worker = ProgramWorker::join()->worker();
        if (only_what_fits) {
          ProgramWorker::join()->desync_check(SyncPoint::finish);
          worker.lift_memory_limit();
        }
        const double most_bytes =
            only_what_fits
                ? static_cast<double>(worker.memory.available_bytes()) / (4 * worker.count)
                : INFINITY;
        sharding::make_whole_together(tensors, worker.connect(worker.active), worker.device,
                                      most_bytes);
      },
      Released());
  module.def(
      "call_per_sample",
      [](const sharding::TensorFunction& function, const Tensors& inputs,
         const sharding::RowAxes& axes) { return call_per_sample(function, inputs, axes); },
      Released());
  module.def("install_new_kernels", sharding::install_new_kernels);
  module.def("has_rule", [](const std::string& name, const std::string& overload) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    const sharding::OperatorRules rules = sharding::rule_table().find(op);
    return rules.split || rules.decompose;
  });
  module.def("set_source_locator", sharding::set_source_locator);
  py::class_<MeteredScope>(module, "WorkMeter")
      .def(py::init())
      .def("__enter__", [](MeteredScope& self) { self.meter.emplace(self.division); })
      .def("__exit__", [](MeteredScope& self, const py::args&) { self.meter.reset(); })
      .def("divided_fraction",
           [](const MeteredScope& self) { return self.division.divided_fraction(); })
      .def("describe", [](const MeteredScope& self) { return describe_division(self.division); });
  py::class_<UndividedScope>(module, "UndividedScope")
      .def(py::init())
      .def("__enter__", [](UndividedScope& self) { self.scope.emplace(nullptr); })
      .def("__exit__", [](UndividedScope& self, const py::args&) { self.scope.reset(); });
}

}  // namespace abreast::engine::python
