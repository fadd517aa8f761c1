#include "api/commands.h"

#include "api/identity.h"
#include "api/inputs.h"
#include "api/launch.h"
#include "api/out_check.h"
#include "api/prediction_table.h"
#include "api/run_files.h"
#include "api/task.h"
#include "base/atomic_file.h"
#include "base/text.h"
#include "base/zip.h"
#include "report/files.h"

namespace abreast {
namespace {

Reply piece_of(int file, int64_t offset) {
  Reply reply{.bytes = std::string(std::min<int64_t>(4 << 20, file_size(file) - offset), '\0')};
  read_at(file, offset, reply.bytes, "a callback's weights");
  return reply;
}

class Training {
 public:
  Training(const PreparedJob& prepared, Fleet& fleet, Chronicle& chronicle,
           const Environment& environment)
      : prepared_(prepared),
        environment_(environment),
        fleet_(fleet),
        chronicle_(chronicle),
        console_(environment.console),
        folder_(prepared.options.out, prepared.options.save_format),
        keeper_(folder_,
                {prepared.run, prepared.options.checkpoint_interval,
                 prepared.options.checkpoint_steps > 0, prepared.options.overwrite,
                 run_details(prepared.options, prepared.job), prepared.options.own.forces_resume,
                 prepared.options.own.stream},
                fleet, chronicle),
        bulletin_(folder_, fleet, chronicle) {}

  std::optional<RunReport> run() {
    check_out(folder_, prepared_);
    std::optional<Checkpoint> checkpoint = keeper_.restore();
    const int64_t steps = prepared_.last_step.value_or(INT64_MAX);
    const std::string& out = prepared_.options.out;
    check_position(keeper_.saved_steps(), steps, out);
    if (keeper_.saved_steps() == steps && folder_.has_finished(steps)) {
      console_.say(
          fmt::format("note: the run in {} has finished its {}; more --epochs continues it", out,
                      format_count(steps, "step")));
      return std::nullopt;
    }
    try {
      train(std::move(checkpoint));
    } catch (const Interrupted& interrupted) {
      const Interrupted told(interrupted.signal(), what_is_kept());
      chronicle_.note({"interrupted", "", chronicle_.steps(), told.what()});
      leave_records("interrupted");
      throw Interrupted(told);
    } catch (const std::exception& error) {
      if (dynamic_cast<const Fault*>(&error) == nullptr) {
        chronicle_.note({"error", "", chronicle_.steps(), error.what()});
      }
      leave_records("failed");
      throw;
    }
    for (const Path& file : folder_.files(prepared_.options.traces)) {
      if (run_files::is_foreign(file))
        console_.say(
            fmt::format("warning: something else wrote {}, so it is left as it is", file.string()));
    }
    return chronicle_.report("finished");
  }

 private:
  void train(std::optional<Checkpoint> checkpoint) {
    const auto model = std::make_shared<AtomicFile>(folder_.model());
    const auto weights = std::make_shared<Descriptor>(scratch_file(folder_.path()));
    const auto review = [&](const Review& asked, const Saved& result) -> std::function<Reply()> {
      if (asked.kind == Review::Kind::file)
        return [asked, file = environment_.review_file] { return piece_of(file, asked.offset); };
      if (asked.kind != Review::Kind::result && asked.kind != Review::Kind::salvage)
        return [asked, reviewer = environment_.reviewer] { return reviewer(asked); };
      has_result_ = asked.kind == Review::Kind::result;
      const char* status = has_result_ ? "finished" : "failed";
      return [write = result_writer(result, model, weights, status),
              report = report_json(chronicle_.report(status))] {
        write([] {});
        return Reply{.report = report};
      };
    };
    const Saved saved = Launcher(prepared_, fleet_, chronicle_, console_,
                                 {&keeper_,
                                  {folder_.model(), weights->get()},
                                  review,
                                  environment_.review_file,
                                  &bulletin_})
                            .run(std::move(checkpoint));
    if (prepared_.options.own.is_program) {  // which has had its result written, if it has one
      fleet_.waiting().throw_if_interrupted();
      return;
    }
    fleet_.finish(Chore(result_writer(saved, model, weights, "finished")),
                  "writing " + folder_.model().string());
  }

  std::function<void(const Chore::Tick&)> result_writer(const Saved& saved,
                                                        const std::shared_ptr<AtomicFile>& model,
                                                        const std::shared_ptr<Descriptor>& weights,
                                                        const char* status) const {
    const std::string& version = prepared_.station.provisions.files.model.version;
    const keras::ModelSource trained{folder_.model(), saved.config, weights->get(),
                                     version.starts_with("3.") ? version : "3.0.0"};
    const RunRecords records = records_of(status);
    const RunRecords description = model_records(*chronicle_.planned(), prepared_.columns);
    return [model, weights, trained, records, description, format = prepared_.options.save_format,
            out = folder_.path()](const Chore::Tick& tick) {
      keras::pack_archive(trained, format, model->descriptor(), tick);
      publish_model(*model, trained.name, description);
      write_records(out, records);
    };
  }

  RunRecords records_of(const std::string& status) const {
    const RunReport report = chronicle_.report(status);
    RunRecords records = report_views(report, prepared_.options.traces);
    std::ranges::move(run_records(report, *chronicle_.planned()), std::back_inserter(records));
    return records;
  }

  std::string what_is_kept() const {
    if (keeper_.saved_steps() == 0 || has_result_ || prepared_.options.own.is_out_temporary)
      return "";
    return fmt::format("; the same command{} goes on from the checkpoint of step {}",
                       prepared_.options.overwrite ? ", without --overwrite," : "",
                       keeper_.saved_steps());
  }

  // An earlier run's records stay with its model until this one has a checkpoint.
  void leave_records(const std::string& status) {
    if (prepared_.options.own.is_out_temporary && keeper_.saved_steps() > 0 && !has_result_) {
      console_.say(fmt::format(
          "note: the checkpoint of step {} is kept in {}; with that as its out, the job goes on",
          keeper_.saved_steps(), folder_.path().string()));
    }
    if (has_result_ || !chronicle_.planned() ||
        (exists(folder_.model()) && keeper_.saved_steps() == 0))
      return;
    try {
      write_records(folder_.path(), records_of(status));
    } catch (const Error& error) {
      console_.say(fmt::format("warning: {}", error.what()));
    }
  }

  const PreparedJob& prepared_;
  const Environment& environment_;
  Fleet& fleet_;
  Chronicle& chronicle_;
  Console& console_;
  RunFolder folder_;
  Keeper keeper_;
  Bulletin bulletin_;
  bool has_result_ = false;
};

void pack_predictions(const Planned& planned, const SharedFile& loose, int descriptor) {
  std::vector<ZipMember> members;
  members.reserve(planned.predictions.size());
  for (const auto& [name, bytes] : planned.predictions)
    members.push_back({name + ".npy", loose.descriptor, bytes});
  write_zip(descriptor, members, loose.name);
}

std::optional<RunReport> run_without_files(Task task, const Options& options,
                                           const Environment& environment) {
  std::optional<RunReport> report;
  run_task(task, options, environment,
           [&](const PreparedJob& prepared, Fleet& fleet, Chronicle& chronicle) {
             Launcher(prepared, fleet, chronicle, environment.console, {}).run();
             report = chronicle.report("finished");
           });
  return report;
}

}  // namespace

std::optional<RunReport> train(const Options& options, const Environment& environment) {
  std::optional<RunReport> report;
  run_task(Task::train, options, environment,
           [&](const PreparedJob& prepared, Fleet& fleet, Chronicle& chronicle) {
             report = Training(prepared, fleet, chronicle, environment).run();
           });
  return report;
}

std::optional<RunReport> evaluate(const Options& options, const Environment& environment) {
  return run_without_files(Task::evaluate, options, environment);
}

std::optional<RunReport> predict(const Options& options, const Environment& environment) {
  if (options.own.is_program) return run_without_files(Task::predict, options, environment);
  std::optional<RunReport> report;
  run_task(Task::predict, options, environment,
           [&](const PreparedJob& prepared, Fleet& fleet, Chronicle& chronicle) {
             prepared.refuse_to_replace_input(options.out);
             AtomicFile predictions(options.out);
             const ClassList classes = saved_classes(options);
             const bool packs = prepared.job.packs_predictions;
             const Descriptor loose =
                 packs ? scratch_file(absolute(Path(options.out)).parent_path()) : Descriptor();
             const SharedFile result{options.out, packs ? loose.get() : predictions.descriptor()};
             Launcher(prepared, fleet, chronicle, environment.console, {.result = result}).run();
             const Planned& planned = chronicle.planned().value();
             if (const std::optional<char> delimiter = prediction_delimiter(options.out)) {
               write_prediction_table(planned, result, classes, *delimiter,
                                      predictions.descriptor());
               // A table has lost the outputs' shapes, which a caller in Python wants.
               if (environment.review_file >= 0)
                 pack_predictions(planned, result, environment.review_file);
             } else if (packs) {
               pack_predictions(planned, result, predictions.descriptor());
             }
             predictions.commit();
             report = chronicle.report("finished");
           });
  return report;
}

std::optional<Planned> plan(const Options& options, const Environment& environment) {
  std::optional<Planned> planned;
  run_task(Task::plan, options, environment,
           [&](const PreparedJob& prepared, Fleet& fleet, Chronicle& chronicle) {
             std::optional<RunFolder> folder;
             if (!options.out.empty()) {
               prepared.refuse_to_replace_input(folder.emplace(options.out).profile());
               run_files::refuse_foreign({folder->profile()});
             }
             Launcher(prepared, fleet, chronicle, environment.console, {}).run();
             planned = chronicle.planned();
             if (folder) write_file(folder->profile(), planned.value().profile_json);
           });
  return planned;
}

}  // namespace abreast
