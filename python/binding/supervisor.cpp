// What the user's own process calls: options, and whole jobs.

#include "agent/run/commands.h"
#include "agent/supervisor/signals.h"
#include "apps/cli/perform.h"
#include "base/digest.h"
#include "base/text.h"
#include "binding.h"
#include "core/report/files.h"
#include "core/report/table.h"
#include "runtime/device/backends.h"
#include "train/layers/layer_registry.h"

namespace abreast::engine::python {
namespace {

using Given = std::vector<std::pair<std::string, std::vector<std::string>>>;

Options read_options(const std::vector<Option>& known, const Given& given) {
  Options options;
  for (const auto& [name, values] : given) {
    const Option& option = find_option(known, name);
    if (option.repeats == Repeats::no) {
      option.set(options, fmt::format("{}", fmt::join(values, ",")));
    } else {
      for (const std::string& value : values) option.set(options, value);
    }
  }
  return options;
}

struct Request {
  Task task = Task::train;
  Options options;
  bool is_chief = false;  // once it has run

  Request(Task task, const Given& given)
      : task(task), options(read_options(options_for(task), given)) {
    apply_outer_options(task, options);
    options.job.training.callback_level = CallbackLevel::when_stopped;
    options.job.backends = read_backend_settings();
  }
};

// Returns JSON, or nothing where the commands do.
std::optional<std::string> perform(const Request& request, const Environment& environment) {
  if (request.task == Task::plan) {
    const std::optional<PlanReport> planned = plan(request.options, environment);
    if (planned) environment.console.say(trim(planned->explanation_text));
    return planned ? std::optional(planned->explanation_json) : std::nullopt;
  }
  const auto infer = request.task == Task::evaluate ? evaluate : predict;
  const std::optional<RunReport> report =
      (request.task == Task::train ? train : infer)(request.options, environment);
  if (!report) return std::nullopt;
  environment.console.say(trim(device_table(*report)));
  return report_json(*report);
}

std::optional<std::string> run(
    Request& request, const std::vector<std::string>& worker_command,
    const std::function<CallbackReply(const CallbackRequest&)>& callback_handler,
    int callback_file) {
  SignalWatch::spare_process();
  Console console(stderr);
  console.set_verbosity(request.options.verbosity);
  try {
    return perform(request, {.worker_command = worker_command,
                             .console = console,
                             .callback_handler = guarded(callback_handler),
                             .callback_file = callback_file,
                             .on_role = [&](bool is_chief) { request.is_chief = is_chief; }});
  } catch (const Error& error) {
    console.clear();
    note_outer_status(static_cast<int>(error.failure()));
    throw;
  }
}

void bind_callbacks(py::module_& module) {
  py::enum_<CallbackLevel>(module, "CallbackLevel")
      .value("when_stopped", CallbackLevel::when_stopped)
      .value("each_epoch", CallbackLevel::each_epoch)
      .value("each_step", CallbackLevel::each_step);
  py::class_<CallbackRequest>(module, "CallbackRequest")
      .def_property_readonly(
          "kind",
          [](const CallbackRequest& review) {
            return std::array{"begin", "step", "epoch", "end", "stopped", "checkpoint"}.at(
                static_cast<size_t>(review.kind));
          })
      .def_readonly("step", &CallbackRequest::step)
      .def_readonly("steps_per_epoch", &CallbackRequest::steps_per_epoch)
      .def_readonly("last_step", &CallbackRequest::last_step)
      .def_readonly("learning_rate", &CallbackRequest::learning_rate)
      .def_readonly("scores", &CallbackRequest::scores)
      .def_property_readonly(
          "callbacks", [](const CallbackRequest& review) { return py::bytes(review.callbacks); })
      .def_readonly("has_weights", &CallbackRequest::has_weights)
      .def_property_readonly(
          "objects", [](const CallbackRequest& review) { return py::bytes(review.objects); });
  py::class_<CallbackReply>(module, "CallbackReply")
      .def(py::init())
      .def_readwrite("stops", &CallbackReply::stops)
      .def_readwrite("learning_rate", &CallbackReply::learning_rate)
      .def_readwrite("weights_step", &CallbackReply::weights_step)
      .def_readwrite("file_bytes", &CallbackReply::file_bytes)
      .def_readwrite("objects", &CallbackReply::objects)
      .def_readwrite("optimizer", &CallbackReply::optimizer);
}

void bind_identity(py::module_& module) {
  py::class_<RunDetails>(module, "RunDetails").def(py::init<Facts, Facts, Facts>());
  module.def("describe_changes", [](const RunDetails& stored, const RunDetails& now) {
    return describe_changes(stored, now, /*has_finished=*/false);
  });
  module.def("digest", [](const py::buffer& contiguous) {
    const py::buffer_info info = contiguous.request();
    return digest(
        {static_cast<const char*>(info.ptr), static_cast<size_t>(info.size * info.itemsize)});
  });
}

}  // namespace

void bind_supervisor(py::module_& module) {
  bind_callbacks(module);
  bind_identity(module);
  py::enum_<Task>(module, "Task")
      .value("train", Task::train)
      .value("evaluate", Task::evaluate)
      .value("predict", Task::predict)
      .value("plan", Task::plan);
  py::class_<UserParts>(module, "UserParts")
      .def_readwrite("has_model", &UserParts::has_model)
      .def_readwrite("has_data", &UserParts::has_data)
      .def_readwrite("is_out_temporary", &UserParts::is_out_temporary)
      .def_readwrite("model_name", &UserParts::model_name)
      .def_readwrite("facts", &UserParts::facts)
      .def_readwrite("details", &UserParts::details)
      .def_readwrite("forces_resume", &UserParts::forces_resume)
      .def_readwrite("stream", &UserParts::stream);
  py::class_<Request>(module, "Request")
      .def(py::init<Task, const Given&>())
      .def_property_readonly("user",
                             [](Request& request) -> UserParts& { return request.options.user; })
      .def_property(
          "model", [](const Request& r) { return r.options.model; },
          [](Request& r, const std::string& path) { r.options.model = path; })
      .def_property(
          "out", [](const Request& r) { return r.options.out; },
          [](Request& r, const std::string& path) { r.options.out = path; })
      .def_property(
          "undecayed", [](const Request& r) { return r.options.job.model.undecayed; },
          [](Request& r, const std::vector<std::string>& paths) {
            r.options.job.model.undecayed = paths;
          })
      .def_property(
          "returns_states", [](const Request& r) { return r.options.job.model.returns_states; },
          [](Request& r, bool does) { r.options.job.model.returns_states = does; })
      .def_property(
          "validates_averages",
          [](const Request& r) { return r.options.job.training.validates_averages; },
          [](Request& r, bool does) { r.options.job.training.validates_averages = does; })
      .def_property(
          "python", [](const Request& r) { return r.options.python; },
          [](Request& r, const std::string& path) { r.options.python = path; })
      .def_property(
          "has_code", [](const Request& r) { return r.options.job.has_user_code; },
          [](Request& r, bool has_code) { r.options.job.has_user_code = has_code; })
      .def_property(
          "callback_level", [](const Request& r) { return r.options.job.training.callback_level; },
          [](Request& r, CallbackLevel level) { r.options.job.training.callback_level = level; })
      .def("place_first",
           [](Request& request, const std::string& layer, const std::string& device) {
             request.options.job.devices.placement.insert(
                 request.options.job.devices.placement.begin(), {layer, device});
           })
      .def("task_count",
           [](const Request& request) {
             return read_cluster(request.options.cluster, environment_variables()).capacity();
           })
      .def_readonly("is_chief", &Request::is_chief)
      .def("run", run, Released());
  module.def(
      "supervise",
      [](const std::vector<std::string>& command, const Given& given) {
        supervise_program(command, [&] {
          return Invocation{.options = read_options(options_for_programs(), given)};
        });
      },
      Released());
  module.def("device_name", [](const std::string& text) { return parse_device(text).name(); });
  module.def("is_built_in", is_built_in);
}

}  // namespace abreast::engine::python
