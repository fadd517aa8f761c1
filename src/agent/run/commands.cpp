#include "agent/run/commands.h"

#include "agent/run/identity.h"
#include "agent/run/inputs.h"
#include "agent/run/launcher.h"
#include "agent/run/out_check.h"
#include "agent/run/prediction_table.h"
#include "agent/run/run_files.h"
#include "agent/run/task.h"
#include "base/atomic_file.h"
#include "base/text.h"
#include "base/zip.h"
#include "core/report/files.h"

namespace abreast::engine {
namespace {

CallbackReply piece_of(int file, int64_t offset) {
  CallbackReply reply{.bytes =
                          std::string(std::min<int64_t>(4 << 20, file_size(file) - offset), '\0')};
  read_at(file, offset, reply.bytes, "a callback's weights");
  return reply;
}

class Training {
 public:
  Training(Chief& chief, const Environment& environment)
      : chief_(chief),
        prepared_(chief.prepared),
        environment_(environment),
        group_(chief.group),
        recorder_(chief.recorder),
        console_(environment.console),
        folder_(prepared_.options.out, prepared_.job().model.save_format),
        checkpoints_(
            folder_, prepared_.job(),
            {prepared_.run, prepared_.job().recovery.overwrite, run_details(prepared_.options),
             prepared_.options.user.forces_resume, prepared_.options.user.stream},
            group_, recorder_),
        progress_writer_(folder_, group_, recorder_) {}

  std::optional<RunReport> run() {
    check_out(folder_, prepared_);
    checkpoints_.read_folder();
    const int64_t taken = checkpoints_.newest()->steps();
    const int64_t last_step = prepared_.last_step.value_or(INT64_MAX);
    const std::string& out = prepared_.options.out;
    check_position(taken, last_step, out);
    if (taken == last_step && checkpoints_.saved_steps() == last_step &&
        folder_.has_finished(last_step)) {
      console_.say(
          fmt::format("note: the run in {} has finished its {}; more --epochs continues it", out,
                      format_count(last_step, "step")));
      return std::nullopt;
    }
    try {
      train();
    } catch (const Deposed&) {
      throw;
    } catch (const Interrupted& interrupted) {
      const Interrupted told(interrupted.signal(), what_is_kept());
      recorder_.note({"interrupted", "", recorder_.steps(), told.what()});
      leave_records("interrupted");
      throw Interrupted(told);
    } catch (const std::exception& error) {
      if (dynamic_cast<const Fault*>(&error) == nullptr) {
        recorder_.note({"error", "", recorder_.steps(), error.what()});
      }
      leave_records("failed");
      throw;
    }
    for (const Path& file : folder_.files(prepared_.job().training.traces)) {
      if (run_files::is_foreign(file))
        console_.say(
            fmt::format("warning: something else wrote {}, so it is left as it is", file.string()));
    }
    return recorder_.report("finished");
  }

 private:
  void train() {
    const auto model = std::make_shared<AtomicFile>(folder_.model());
    const auto weights = std::make_shared<Descriptor>(scratch_file(folder_.path()));
    const auto callback = [&](const CallbackRequest& asked,
                              const Saved& result) -> std::function<CallbackReply()> {
      if (asked.kind == CallbackRequest::Kind::file)
        return [asked, file = environment_.callback_file] { return piece_of(file, asked.offset); };
      if (asked.kind != CallbackRequest::Kind::result &&
          asked.kind != CallbackRequest::Kind::salvage)
        return [asked, callback_handler = environment_.callback_handler] {
          return callback_handler(asked);
        };
      chief_.has_result = asked.kind == CallbackRequest::Kind::result;
      const char* status = chief_.has_result ? "finished" : "failed";
      return [write = result_writer(result, model, weights, status),
              report = report_json(recorder_.report(status))] {
        write([] {});
        return CallbackReply{.report = report};
      };
    };
    const Saved saved = Launcher(chief_, {&checkpoints_,
                                          {folder_.model(), weights->get()},
                                          callback,
                                          environment_.callback_file,
                                          &progress_writer_})
                            .run();
    if (prepared_.options.user.is_program) {  // which has had its result written, if it has one
      group_.event_loop().throw_if_interrupted();
      return;
    }
    group_.finish(BackgroundTask(result_writer(saved, model, weights, "finished")),
                  "writing " + folder_.model().string());
  }

  std::function<void(const BackgroundTask::Tick&)> result_writer(
      const Saved& saved, const std::shared_ptr<AtomicFile>& model,
      const std::shared_ptr<Descriptor>& weights, const char* status) const {
    const std::string& version = prepared_.node.worker_spec.files.model.version;
    const ModelFile trained{folder_.model(), saved.config, weights->get(),
                            version.starts_with("3.") ? version : "3.0.0"};
    const RunRecords records = records_of(status);
    const RunRecords description = model_records(*recorder_.planned(), prepared_.columns);
    return
        [model, weights, trained, records, description, format = prepared_.job().model.save_format,
         out = folder_.path()](const BackgroundTask::Tick& tick) {
          write_model_file(trained, format, model->descriptor(), tick);
          publish_model(*model, trained.name, description);
          write_records(out, records);
        };
  }

  RunRecords records_of(const std::string& status) const {
    const RunReport report = recorder_.report(status);
    RunRecords records = report_views(report, prepared_.job().training.traces);
    std::ranges::move(run_records(report, *recorder_.planned()), std::back_inserter(records));
    return records;
  }

  std::string what_is_kept() const {
    if (checkpoints_.saved_steps() == 0 || chief_.has_result ||
        prepared_.options.user.is_out_temporary)
      return "";
    return fmt::format("; the same command{} goes on from the checkpoint of step {}",
                       prepared_.job().recovery.overwrite ? ", without --overwrite," : "",
                       checkpoints_.saved_steps());
  }

  // An earlier run's records stay with its model until this one has a checkpoint.
  void leave_records(const std::string& status) {
    if (prepared_.options.user.is_out_temporary && checkpoints_.saved_steps() > 0 &&
        !chief_.has_result) {
      console_.say(fmt::format(
          "note: the checkpoint of step {} is kept in {}; with that as its out, the job goes on",
          checkpoints_.saved_steps(), folder_.path().string()));
    }
    if (chief_.has_result || !recorder_.planned() ||
        (exists(folder_.model()) && checkpoints_.saved_steps() == 0))
      return;
    try {
      write_records(folder_.path(), records_of(status));
    } catch (const Error& error) {
      console_.say(fmt::format("warning: {}", error.what()));
    }
  }

  Chief& chief_;
  const PreparedJob& prepared_;
  const Environment& environment_;
  WorkerGroup& group_;
  RunRecorder& recorder_;
  Console& console_;
  RunFolder folder_;
  CheckpointManager checkpoints_;
  ProgressWriter progress_writer_;
};

void pack_predictions(const PlanReport& planned, const SharedFile& loose, int descriptor) {
  std::vector<ZipMember> members;
  members.reserve(planned.predictions.size());
  for (const auto& [name, bytes] : planned.predictions)
    members.push_back({name + ".npy", loose.descriptor, bytes});
  write_zip(descriptor, members, loose.name);
}

std::optional<RunReport> run_without_files(Task task, const Options& options,
                                           const Environment& environment) {
  std::optional<RunReport> report;
  run_task(task, options, environment, [&](Chief& chief) {
    Launcher(chief, {.callback_file = environment.callback_file}).run();
    report = chief.recorder.report("finished");
  });
  return report;
}

}  // namespace

std::optional<RunReport> train(const Options& options, const Environment& environment) {
  std::optional<RunReport> report;
  run_task(Task::train, options, environment,
           [&](Chief& chief) { report = Training(chief, environment).run(); });
  return report;
}

std::optional<RunReport> evaluate(const Options& options, const Environment& environment) {
  return run_without_files(Task::evaluate, options, environment);
}

std::optional<RunReport> predict(const Options& options, const Environment& environment) {
  if (options.user.is_program) return run_without_files(Task::predict, options, environment);
  std::optional<RunReport> report;
  run_task(Task::predict, options, environment, [&](Chief& chief) {
    chief.prepared.refuse_to_replace_input(options.out);
    AtomicFile predictions(options.out);
    const ClassList classes = saved_classes(options);
    const bool packs = chief.prepared.job().data.packs_predictions;
    const Descriptor loose =
        packs ? scratch_file(absolute(Path(options.out)).parent_path()) : Descriptor();
    const SharedFile result{options.out, packs ? loose.get() : predictions.descriptor()};
    Launcher(chief, {.result = result, .callback_file = environment.callback_file}).run();
    const PlanReport& planned = chief.recorder.planned().value();
    if (const std::optional<char> delimiter = prediction_delimiter(options.out)) {
      write_prediction_table(planned, result, classes, *delimiter, predictions.descriptor());
      // A table has lost the outputs' shapes, which a caller in Python wants.
      if (environment.callback_file >= 0)
        pack_predictions(planned, result, environment.callback_file);
    } else if (packs) {
      pack_predictions(planned, result, predictions.descriptor());
    }
    predictions.commit();
    report = chief.recorder.report("finished");
  });
  return report;
}

std::optional<PlanReport> plan(const Options& options, const Environment& environment) {
  std::optional<PlanReport> planned;
  run_task(Task::plan, options, environment, [&](Chief& chief) {
    std::optional<RunFolder> folder;
    if (!options.out.empty()) {
      chief.prepared.refuse_to_replace_input(folder.emplace(options.out).profile());
      run_files::refuse_foreign({folder->profile()});
    }
    Launcher(chief, {}).run();
    planned = chief.recorder.planned();
    if (folder) write_file(folder->profile(), planned.value().profile_json);
  });
  return planned;
}

}  // namespace abreast::engine
