// What a Python worker calls: whole jobs, custom loops, and collectives.

#include "models.h"
#include "program/free_form.h"
#include "worker/model_job.h"

namespace abreast::python {
namespace {

ProgramWorker& program() {
  return *ProgramWorker::join();
}

void run_job(const std::function<OwnModel(const Tensors& inputs)>& model,
             const std::optional<keras::CustomCode>& custom, const std::optional<Source>& data,
             const std::optional<Source>& validation,
             const std::vector<std::pair<std::string, PythonLoss>>& scores,
             const std::shared_ptr<OwnOptimizer>& optimizer, double learning_rate,
             const std::optional<ObjectState>& objects) {
  OwnCode own{{}, custom, data, validation, {}, optimizer, learning_rate};
  if (objects) own.objects = *objects;
  if (model)
    own.model = [make = guarded(model)](const Portion& example) { return make(example.inputs); };
  for (const auto& [name, score] : scores) own.scores.push_back({name, measuring(score)});
  run_own_job(program().job(), program().worker(), own);
  program().leave();
}

std::unique_ptr<CustomLoop> make_loop(const OwnModel& model,
                                      const std::shared_ptr<OwnOptimizer>& optimizer,
                                      double learning_rate, int64_t batch_size,
                                      const PythonLoss& loss, const Tensors& labels,
                                      const std::function<void()>& before_saving) {
  const py::gil_scoped_release released;
  CustomLoop::Setup setup{model, optimizer, learning_rate,         batch_size,
                          {},    labels,    guarded(before_saving)};
  if (loss) setup.loss = measuring(loss);
  return std::make_unique<CustomLoop>(program(), std::move(setup));
}

void bind_loops(py::module_& module) {
  py::class_<CustomLoop>(module, "Loop")
      .def(py::init(&make_loop))
      .def(
          "step",
          [](CustomLoop& loop, const PythonLoss& loss, const Tensors& inputs,
             const Tensors& labels) {
            return loop.step(measuring(loss), {inputs, {labels}}, /*may_save=*/false);
          },
          Released())
      .def("save_if_due", &CustomLoop::save_if_due, Released())
      .def("predict", &CustomLoop::predict, Released())
      .def("begin_epoch", &CustomLoop::begin_epoch)
      .def("end_epoch", &CustomLoop::end_epoch, Released())
      .def("finish_if_exit_is_clean", &CustomLoop::finish_if_exit_is_clean, Released())
      .def(
          "finish",
          [](CustomLoop& loop) {
            const auto [report, weights] = loop.finish();
            return std::pair(report, weights);
          },
          Released());
  py::class_<FreeForm>(module, "FreeForm")
      .def(py::init<CustomLoop&, Tensors>(), py::keep_alive<1, 2>())
      .def("share_of",
           [](const FreeForm& form, int64_t size) {
             return std::pair(form.share_of(size).begin, form.share_of(size).end);
           })
      .def(
          "begin",
          [](FreeForm& form, int64_t size, int64_t begin, int64_t end, double mark) {
            return form.begin(size, {begin, end}, mark);
          },
          Released())
      .def(
          "backward",
          [](FreeForm& form, const at::Tensor& loss, const at::Tensor& count, bool is_sum,
             int64_t samples, const at::Tensor& scale, bool retains_graph) {
            return form.backward(
                count.defined() ? Measured{loss, count} : measure_loss(loss, samples, is_sum),
                scale, retains_graph);
          },
          Released())
      .def("pause", &FreeForm::pause)
      .def("end", &FreeForm::end, Released());
  module.def("stored_rest", [] { return py::bytes(CustomLoop::stored_rest(program().job())); });
  module.def("fingerprint", fingerprint);
}

}  // namespace

void bind_worker(py::module_& module) {
  module.def("join", [] { return ProgramWorker::join() != nullptr; }, Released());
  module.def("device", [] { return program().worker().device.str(); });
  module.def("seed", [] { return program().job().seed; });
  module.def("shuffles", [] { return program().job().shuffle; });
  module.def("trains", [] {
    return program().job().task == Task::train || program().job().task == Task::plan;
  });
  module.def("was_given",
             [](const std::string& option) { return program().job().was_given(option); });
  module.def("resumes", [] { return program().job().position.steps > 0; });
  module.def("steps", [] { return program().worker().step; });
  module.def("rank", [] { return rank_in(program().worker().team, program().worker().id); });
  module.def("size", [] { return program().worker().team.size(); });
  module.def("writes_files", [] { return program().writes_files(); });
  module.def("shared_file", [] { return program().shared_file(); });
  module.def("roll_calls", [] { return program().roll_calls(); });
  module.def("is_between_steps",
             [] { return program().worker().journal.doing().phase == Phase::own_code; });
  module.def("note", [](const std::string& message) {
    program().worker().announce(Event{"note", "", program().worker().step, message});
  });
  module.def("tick", [] { program().worker().journal.tick(); });
  module.def("set_memory_hint", [](const std::string& hint) { program().set_memory_hint(hint); });
  module.def(
      "gather", [](const at::Tensor& tensor) { return program().gather(tensor); }, Released());
  module.def("run_job", run_job, Released());
  bind_loops(module);
}

}  // namespace abreast::python
