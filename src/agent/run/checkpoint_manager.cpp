#include "agent/run/checkpoint_manager.h"

#include "base/digest.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr const char* kOverwriteHint = "choose another --out, or add --overwrite to start afresh";

}  // namespace

CheckpointManager::CheckpointManager(const RunFolder& folder, const Job& job, Settings settings,
                                     WorkerGroup& group, RunRecorder& recorder)
    : run_folder_(folder),
      folder_(folder.checkpoints()),
      settings_(std::move(settings)),
      group_(group),
      agent_(group.agent()),
      recorder_(recorder),
      schedule_(job, agent_.context.worker_spec.host, agent_.event_loop.now()),
      began_(std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1)) {}

CheckpointManager::~CheckpointManager() {
  if (!commit_) folder_.discard_staging();
}

void CheckpointManager::read_folder() {
  if (settings_.overwrite) return;
  const auto found = std::make_shared<CheckpointFolder::Search>();
  group_.finish(
      BackgroundTask([found, folder = folder_](const auto& tick) { *found = folder.search(tick); }),
      "reading the checkpoints");
  auto& [checkpoint, newest_run, damage] = *found;
  const std::optional<Facts> run = checkpoint ? checkpoint->manifest.run : newest_run;
  const std::string place = run_folder_.path();
  if (run && *run != settings_.run) {
    throw bad_input("{} holds another run: {}", place,
                    describe_differences(*run, "there", settings_.run, "now"))
        .with_hint(kOverwriteHint);
  }
  if (!run) {
    if (!damage.empty() && !agent_.held && group_.holdings().empty()) {
      throw bad_input("no checkpoint in {} can be read: {}", place, damage.front())
          .with_hint(kOverwriteHint);
    }
    if (exists(run_folder_.model())) {
      throw bad_input("{} already holds a trained model, and no checkpoint to go on from", place)
          .with_hint(kOverwriteHint);
    }
  }
  if (const std::string changes = checkpoint ? changes_in(checkpoint->manifest) : "";
      !changes.empty()) {
    throw bad_input("{} holds another run: {}", place, changes)
        .with_hint(settings_.details.code.empty()
                       ? "ask for more --epochs, choose another --out, or add --overwrite to start "
                         "afresh"
                       : "choose another out=, start afresh with overwrite=True, or go on from the "
                         "checkpoint all the same with force_resume=True");
  }
  for (const std::string& problem : damage) {
    recorder_.note_once(
        {.kind = "checkpoint", .message = "a damaged checkpoint is passed over: " + problem});
  }
  if (!checkpoint || (agent_.held && agent_.held->manifest.began != checkpoint->manifest.began))
    return;
  saved_steps_ = checkpoint->steps();
  if (!agent_.held || agent_.held->steps() <= saved_steps_)
    agent_.held = std::make_shared<Checkpoint>(std::move(*checkpoint));
}

std::string CheckpointManager::changes_in(const Manifest& manifest) const {
  if (settings_.forces_resume) return "";
  return describe_changes(manifest.details, settings_.details,
                          run_folder_.has_finished(manifest.position.steps));
}

// Once the job is under way, a folder that a newcomer brings cannot turn it into an earlier or a
// later run.
bool CheckpointManager::is_ours(const Holding& holding) const {
  const Manifest& manifest = holding.manifest;
  if (holding.is_live) return true;
  return manifest.run == settings_.run && changes_in(manifest).empty() &&
         (!recorder_.planned() || manifest.began == began_);
}

void CheckpointManager::take_from(int task, bool is_live) {
  const CheckpointPtr fetched = group_.fetch(task);
  if (!fetched) return;
  const std::string where = fmt::format("the checkpoint of step {} on {}", fetched->steps(),
                                        agent_.context.cluster.task_name(task));
  const auto is_sound = std::make_shared<bool>(true);
  const auto verify = [=](const BackgroundTask::Tick& tick) {
    *is_sound = digest_file(fetched->state.get(), where, 0, [&](Range) { tick(); }) ==
                fetched->manifest.state_checksum;
  };
  if (!is_live) group_.finish(BackgroundTask(verify), "reading a checkpoint");
  if (*is_sound) agent_.hold(fetched);
  if (!is_live) {
    recorder_.note_once(
        {*is_sound ? "note" : "checkpoint", "", fetched->steps(),
         where + (*is_sound ? " is the newest" : " is damaged, and is passed over")});
  }
}

CheckpointPtr CheckpointManager::newest() {
  for (bool has_fetched = true; std::exchange(has_fetched, false);) {
    Manifest best = agent_.held ? agent_.held->manifest : Manifest();
    std::pair<int, bool> source;
    for (const auto& [task, holding] : group_.holdings()) {
      if (!is_ours(holding) || !is_newer(holding.manifest, best)) continue;
      std::tie(best, source, has_fetched) =
          std::tuple(holding.manifest, std::pair(task, holding.is_live), true);
    }
    if (has_fetched) take_from(source.first, source.second);
  }
  if (!agent_.held && agent_.view.saved_steps > 0) {
    throw Error(Failure::device,
                "the job had saved step {}, but no host that is left has its state",
                agent_.view.saved_steps)
        .with_hint("run the same commands again, with the --out of the host that was the chief");
  }
  if (!agent_.held) return std::make_shared<Checkpoint>(Checkpoint{.manifest = stamped({})});
  settings_.stream = agent_.held->manifest.stream;
  began_ = agent_.held->manifest.began;
  unsaved_ = agent_.held->path.empty() ? agent_.held : nullptr;
  return std::make_shared<Checkpoint>(Checkpoint{agent_.held->path, stamped(agent_.held->manifest),
                                                 duplicate(agent_.held->state.get()),
                                                 agent_.held->samples});
}

Manifest CheckpointManager::stamped(Manifest manifest) const {
  manifest.run = settings_.run;
  manifest.details = settings_.details;
  manifest.stream = settings_.stream;
  manifest.began = began_;
  return manifest;
}

bool CheckpointManager::is_due() {
  const Seconds now = agent_.event_loop.now();
  // The workers pass over a request in a step that has its checkpoint already.
  if (is_busy() || (is_requested_ && now - pause_began_ < Seconds(1))) return false;
  is_requested_ = schedule_.is_disk_due(now) || schedule_.is_mirror_due(now);
  pause_began_ = now;
  return is_requested_;
}

void CheckpointManager::begin(int worker, const StagingFileRequest& wanted) {
  const Seconds now = agent_.event_loop.now();
  is_requested_ = false;
  is_for_disk_ = !wanted.is_optional || schedule_.is_disk_due(now);
  if (!is_for_disk_ && !schedule_.is_mirror_due(now)) {  // the request was made twice
    group_.tell(worker, StagingFile{});
    return;
  }
  schedule_.note_copy(now, is_for_disk_);
  pause_began_ = now - Seconds(wanted.spent_seconds);
  const auto draft = std::make_shared<Checkpoint>(
      Checkpoint{.manifest = stamped(recorder_.mark(wanted.checkpoint.value(), wanted.usage))});
  draft_ = draft;
  // These records stand if the job dies before it writes any others.
  if (is_for_disk_)
    records_ = run_records(recorder_.report("interrupted"), recorder_.planned().value());
  try {
    if (is_for_disk_) draft->path = run_folder_.checkpoints();
    draft->state = is_for_disk_ ? folder_.begin_staging() : anonymous_file("abreast-state");
    group_.give_staging_file(worker, draft->state.get());
  } catch (const Error& error) {
    group_.tell(worker, StagingFile{});
    fail(error.what());
  }
}

void CheckpointManager::take(const Saved& saved) {
  schedule_.set_pause(agent_.event_loop.now() - pause_began_);
  if (!saved.problem.empty()) {
    fail(saved.problem);
  } else if (is_for_disk_) {
    begin_saving(draft_, /*is_staged=*/true);
  } else {
    agent_.hold(std::exchange(draft_, nullptr));
    group_.back_up();
  }
}

void CheckpointManager::begin_saving(CheckpointPtr checkpoint, bool is_staged) {
  draft_ = std::move(checkpoint);
  is_for_disk_ = true;
  unsaved_.reset();
  if (!is_staged && recorder_.planned()) {
    RunReport report = recorder_.report("interrupted");
    std::tie(report.steps, report.history, report.epoch_seconds) =
        std::tuple(draft_->steps(), draft_->manifest.history, draft_->manifest.epoch_seconds);
    records_ = run_records(report, *recorder_.planned());
  }
  commit_.emplace([folder = folder_, draft = draft_, records = records_, out = run_folder_.path(),
                   is_new_run = settings_.overwrite, is_staged](const auto& tick) {
    // The records are written first, so that the report of an earlier, finished run cannot be taken
    // for this one's.
    write_records(out, records);
    is_staged ? folder.commit(draft->state, draft->manifest, is_new_run, tick)
              : folder.add(*draft, is_new_run, tick);
  });
}

void CheckpointManager::update() {
  if (commit_ && commit_->is_done()) conclude([&] { commit_->finish(); });
  if (unsaved_ && !is_busy() && recorder_.planned()) begin_saving(unsaved_, /*is_staged=*/false);
}

void CheckpointManager::end_attempt() {
  if (commit_) conclude([&] { group_.finish(std::move(*commit_), "writing a checkpoint"); });
  draft_.reset();
  is_requested_ = false;
}

void CheckpointManager::save_newest() {
  if (agent_.held || !group_.holdings().empty()) newest();
  if (unsaved_) begin_saving(unsaved_, /*is_staged=*/false);
  end_attempt();
}

void CheckpointManager::conclude(const std::function<void()>& wait) {
  try {
    wait();
    commit_.reset();
    const CheckpointPtr saved = std::exchange(draft_, nullptr);
    saved_steps_ = saved->steps();
    settings_.overwrite = false;
    if (!agent_.held || agent_.held->steps() <= saved_steps_) {
      agent_.held =
          std::make_shared<Checkpoint>(Checkpoint{run_folder_.checkpoints(), saved->manifest,
                                                  duplicate(saved->state.get()), saved->samples});
    }
    group_.back_up();
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    if (ours != nullptr && ours->failure() == Failure::device) throw;  // it is still at the disk
    commit_.reset();
    fail(error.what());
  }
}

void CheckpointManager::fail(const std::string& problem) {
  const int64_t steps = std::exchange(draft_, nullptr)->steps();
  if (!is_for_disk_) {
    recorder_.note_once(
        {.kind = "checkpoint", .message = "the state could not be mirrored: " + problem});
    return;
  }
  folder_.discard_staging();
  recorder_.note(
      {"checkpoint", "", steps,
       fmt::format("the checkpoint of step {} was not saved in {}: {}; {}", steps,
                   run_folder_.path().string(), problem,
                   saved_steps_ == 0 ? "there is none to go on from"
                                     : fmt::format("that of step {} stands", saved_steps_))});
}

}  // namespace abreast::engine
