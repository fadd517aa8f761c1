#include "agent/run/checkpoint_manager.h"

#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr const char* kOverwriteHint = "choose another --out, or add --overwrite to start afresh";

}  // namespace

CheckpointManager::CheckpointManager(const RunFolder& folder, Settings settings, WorkerGroup& group,
                                     RunRecorder& recorder)
    : run_folder_(folder),
      folder_(folder.checkpoints()),
      settings_(std::move(settings)),
      group_(group),
      recorder_(recorder),
      last_request_(group.event_loop().now()) {}

CheckpointManager::~CheckpointManager() {
  if (!commit_) folder_.discard_staging();
}

std::optional<Checkpoint> CheckpointManager::restore() {
  if (settings_.overwrite) return std::nullopt;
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
  if (!run && !std::exchange(has_restored_, true)) {
    if (!damage.empty()) {
      throw bad_input("no checkpoint in {} can be read: {}", place, damage.front())
          .with_hint(kOverwriteHint);
    }
    if (exists(run_folder_.model())) {
      throw bad_input("{} already holds a trained model, and no checkpoint to go on from", place)
          .with_hint(kOverwriteHint);
    }
  }
  if (checkpoint) {
    check_details(checkpoint->manifest);
    settings_.stream = checkpoint->manifest.stream;
  }
  has_restored_ = true;
  for (const std::string& problem : damage) {
    recorder_.note_once(
        {.kind = "checkpoint", .message = "a damaged checkpoint is passed over: " + problem});
  }
  saved_steps_ = checkpoint ? checkpoint->manifest.position.steps : 0;
  return std::move(checkpoint);
}

void CheckpointManager::check_details(const Manifest& manifest) const {
  const bool has_finished = run_folder_.has_finished(manifest.position.steps);
  const std::string changes = describe_changes(manifest.details, settings_.details, has_finished);
  if (changes.empty() || settings_.forces_resume) return;
  throw bad_input("{} holds another run: {}", run_folder_.path().string(), changes)
      .with_hint(settings_.details.code.empty()
                     ? "ask for more --epochs, choose another --out, or add --overwrite to start "
                       "afresh"
                     : "choose another out=, start afresh with overwrite=True, or go on from the "
                       "checkpoint all the same with force_resume=True");
}

// By default, checkpoints cost at most 0.5% of the run's time.
bool CheckpointManager::is_due() {
  const Seconds interval = settings_.interval.value_or(std::max(Seconds(60), 200 * pause_));
  const Seconds now = group_.event_loop().now();
  if (settings_.counts_steps || is_busy() || now - last_request_ < interval) return false;
  last_request_ = now;
  return true;
}

void CheckpointManager::begin(int worker, const StagingFileRequest& wanted) {
  manifest_ = recorder_.mark(wanted.checkpoint.value(), wanted.usage);
  manifest_->run = settings_.run;
  manifest_->details = settings_.details;
  manifest_->stream = settings_.stream;
  // These records stand if the job dies before it writes any others.
  records_ = run_records(recorder_.report("interrupted"), recorder_.planned().value());
  last_request_ = group_.event_loop().now();
  try {
    staging_file_ = std::make_shared<Descriptor>(folder_.begin_staging());
    group_.give_staging_file(worker, staging_file_->get());
  } catch (const Error& error) {
    group_.tell(worker, StagingFile{});
    fail(error.what());
  }
}

void CheckpointManager::take(const Saved& saved) {
  pause_ = group_.event_loop().now() - last_request_;
  if (!saved.problem.empty()) {
    fail(saved.problem);
    return;
  }
  commit_.emplace([folder = folder_, staging_file = staging_file_, manifest = *manifest_,
                   records = records_, out = run_folder_.path(),
                   is_new_run = settings_.overwrite](const auto& tick) {
    // The records are written first, so that the report of an earlier, finished run cannot be taken
    // for this one's.
    write_records(out, records);
    folder.commit(*staging_file, manifest, is_new_run, tick);
  });
}

void CheckpointManager::update() {
  if (commit_ && commit_->is_done()) conclude([&] { commit_->finish(); });
}

void CheckpointManager::end_attempt() {
  if (commit_) conclude([&] { group_.finish(std::move(*commit_), "writing a checkpoint"); });
  manifest_.reset();
  staging_file_.reset();
}

void CheckpointManager::conclude(const std::function<void()>& wait) {
  try {
    wait();
    commit_.reset();
    saved_steps_ = std::exchange(manifest_, std::nullopt)->position.steps;
    settings_.overwrite = false;
    staging_file_.reset();
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    if (ours != nullptr && ours->failure() == Failure::device) throw;  // it is still at the disk
    commit_.reset();
    fail(error.what());
  }
}

void CheckpointManager::fail(const std::string& problem) {
  const int64_t steps = std::exchange(manifest_, std::nullopt)->position.steps;
  staging_file_.reset();
  folder_.discard_staging();
  recorder_.note(
      {"checkpoint", "", steps,
       fmt::format("the checkpoint of step {} was not saved in {}: {}; {}", steps,
                   run_folder_.path().string(), problem,
                   saved_steps_ == 0 ? "there is none to go on from"
                                     : fmt::format("that of step {} stands", saved_steps_))});
}

}  // namespace abreast::engine
