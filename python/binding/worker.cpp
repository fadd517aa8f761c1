// What a Python worker calls: whole jobs, custom loops, and collectives.

#include "frontends/keras/frontend.h"
#include "models.h"
#include "runtime/worker/fork_server.h"
#include "runtime/worker/threads.h"
#include "train/loops/manual_step.h"
#include "train/loops/own_step.h"
#include "train/loops/run_job.h"

namespace abreast::engine::python {
namespace {

ProgramWorker& program() {
  return *ProgramWorker::join();
}

void run_python_job(const std::function<UserModel(const Tensors& inputs)>& model,
                    const std::optional<keras::CustomCode>& custom,
                    const std::optional<Source>& data, const std::optional<Source>& validation,
                    const std::vector<std::pair<std::string, PythonLoss>>& scores,
                    const std::shared_ptr<UserOptimizer>& optimizer, double learning_rate,
                    const std::optional<ObjectState>& objects) {
  const ObjectState state = objects.value_or(ObjectState());
  FrontEnd front_end = keras::front_end(custom ? &*custom : nullptr, state);
  if (model) {
    UserTraining training{.optimizer = optimizer};
    if (optimizer) optimizer->learning_rate = learning_rate;
    for (const auto& [name, score] : scores) training.metrics.push_back({name, measuring(score)});
    const auto build = [&state, describe = guarded(model)](const Tensors& inputs) {
      UserModel built = describe(inputs);
      built.hooks.objects = state;
      return built;
    };
    front_end = user_front_end(build, training);
  }
  run_job(program().job(), program().worker(), front_end, {data, validation});
  program().process().finish_attempt();
}

// Each score has a name, and says whether it is better higher.
void run_own_steps(const std::function<UserModel(const Tensors& inputs)>& model,
                   const std::optional<Source>& data, const std::optional<Source>& validation,
                   const std::vector<std::pair<std::string, bool>>& scores,
                   const decltype(StepCode::tensors)& tensors, const decltype(StepCode::run)& run,
                   const std::shared_ptr<UserOptimizer>& optimizer, const ObjectState& objects) {
  StepCode code{.tensors = guarded(tensors), .run = guarded(run)};
  for (const auto& [name, is_better_higher] : scores)
    code.scores.push_back({name, is_better_higher});
  const FrontEnd describe = user_front_end(guarded(model), {{UserMetric()}, optimizer});
  const auto front_end = [&](const Job& job, const JobData& job_data) {
    ModelSpec spec = describe(job, job_data);
    spec.hooks.objects = objects;
    give_own_step(spec, code, program());
    return spec;
  };
  run_job(program().job(), program().worker(), front_end, {data, validation});
  program().process().finish_attempt();
}

bool join() {
  ProgramWorker* worker = ProgramWorker::join();
  if (worker == nullptr) return false;
  worker->process().unlocked = [](const std::function<void()>& call) {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    call();
  };
  return true;
}

std::unique_ptr<UserLoop> make_loop(const UserModel& model,
                                    const std::shared_ptr<UserOptimizer>& optimizer,
                                    double learning_rate, int64_t batch_size,
                                    const PythonLoss& loss, const Tensors& labels,
                                    const std::function<void()>& before_saving,
                                    const Rewinder& rewinder) {
  const py::gil_scoped_release released;
  if (optimizer) optimizer->learning_rate = learning_rate;
  const auto make_model = [&](const Job& job, const UserMetric& measure) {
    return make_model_spec(job, model, {{measure}, optimizer});
  };
  UserLoop::Setup setup{make_model, batch_size, {}, false, labels, guarded(before_saving),
                        rewinder};
  if (loss) setup.loss = measuring(loss);
  return std::make_unique<UserLoop>(program(), std::move(setup));
}

void bind_loops(py::module_& module) {
  py::class_<UserLoop>(module, "Loop")
      .def(py::init(&make_loop))
      .def(
          "step",
          [](UserLoop& loop, const PythonLoss& loss, const Tensors& inputs, const Tensors& labels) {
            return loop.step(measuring(loss), {inputs, {labels}}, /*may_save=*/false);
          },
          Released())
      .def("save_if_due", &UserLoop::save_if_due, Released())
      .def(
          "commit_step", [](UserLoop& loop) { loop.trainer().commit_step(); }, Released())
      .def(
          "mark_step", [](UserLoop& loop) { loop.trainer().mark_step(); }, Released())
      .def("predict", &UserLoop::predict, Released())
      .def("begin_epoch", &UserLoop::begin_epoch)
      .def("end_epoch", &UserLoop::end_epoch, Released())
      .def("finish_if_exit_is_clean", &UserLoop::finish_if_exit_is_clean, Released())
      .def(
          "finish",
          [](UserLoop& loop) {
            const auto [report, weights] = loop.finish();
            return std::pair(report, weights);
          },
          Released());
  py::class_<ManualStep>(module, "ManualStep")
      .def(py::init<UserLoop&, Tensors>(), py::keep_alive<1, 2>())
      .def("shares_of", &ManualStep::shares_of)
      .def(
          "begin",
          [](ManualStep& step, const std::vector<int64_t>& shares, double fingerprint,
             bool may_save) {
            return step.begin(program().partition(shares), fingerprint, may_save);
          },
          Released())
      .def(
          "add_loss",
          [](ManualStep& step, const at::Tensor& value, const at::Tensor& count) {
            step.add_loss({value, count});
          },
          Released())
      .def("set_accumulating", &ManualStep::set_accumulating)
      .def("make_gradient", &ManualStep::make_gradient)
      .def("release", &ManualStep::release)
      .def("pause", &ManualStep::pause)
      .def("end", &ManualStep::end, Released());
  module.def("stored_rest", [] { return py::bytes(UserLoop::stored_rest(program().job())); });
  module.def("fingerprint",
             [](const at::Tensor& batch) { return fingerprint(batch, program().worker().step); });
  module.def(
      "upload", [](const at::Tensor& tensor) { return upload(tensor, program().worker().device); },
      Released());
  module.def(
      "reduce_score",
      [](const at::Tensor& value, const at::Tensor& count, int64_t batch_size) {
        return reduce_score({value, count}, batch_size);
      },
      Released());
}

}  // namespace

void bind_worker(py::module_& module) {
  module.def("start_fork_server", start_fork_server);
  module.def("join", join, Released());
  module.def("is_aborted", [] { return program().process().is_aborted(); });
  module.def("rejoin", [] { program().rejoin(); }, Released());
  module.def("is_restart", [] { return program().job().attempt.committed.has_value(); });
  module.def("confirm", [] {
    // Only the main thread can pause for a rescue.
    if (gettid() == getpid() && program().process().is_aborted())
      program().worker().connect(program().worker().active).confirm();
  });
  module.def("stack_signal_and_file",
             [] { return std::pair(kInterpreterStackSignal, interpreter_stack_file()); });
  module.def("device", [] { return program().worker().device.str(); });
  module.def("seed", [] { return program().job().training.seed; });
  module.def("shuffles", [] { return program().job().data.shuffle; });
  module.def("trains", [] { return program().job().trains(); });
  module.def("was_given",
             [](const std::string& option) { return program().job().was_given(option); });
  module.def("resumes", [] { return program().job().resumes(); });
  module.def("steps", [] { return program().worker().step; });
  module.def("rank", [] { return rank_in(program().worker().active, program().worker().id); });
  module.def("size", [] { return program().worker().active.size(); });
  module.def("writes_files", [] { return program().writes_files(); });
  module.def("shared_file", [] { return program().shared_file(); });
  module.def("desync_checks", [] { return program().desync_checks(); });
  module.def("is_between_steps",
             [] { return program().worker().heartbeat.phase_info().phase == Phase::user_code; });
  module.def("note", [](const std::string& message) {
    program().worker().announce(Event{"note", "", program().worker().step, message});
  });
  module.def("tick", [] { program().worker().heartbeat.tick(); });
  module.def("memory_limit", [] {
    return program().job().attempt.topology.ranks[program().worker().id].memory_limit;
  });
  module.def("used_bytes", [] { return program().worker().memory.used_bytes(); });
  module.def("peak_bytes", [] { return program().worker().memory.peak_bytes(); });
  module.def("reset_peak", [] { program().worker().memory.reset_peak(); });
  module.def(
      "gather", [](const at::Tensor& tensor) { return program().gather(tensor); }, Released());
  module.def(
      "scatter", [](const Tensors& parts, int root) { return program().scatter(parts, root); },
      Released());
  module.def("run_job", run_python_job, Released());
  module.def("run_own_steps", run_own_steps, Released());
  bind_loops(module);
}

}  // namespace abreast::engine::python
