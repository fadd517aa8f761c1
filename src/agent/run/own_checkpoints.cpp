#include "agent/run/own_checkpoints.h"

#include "agent/run/checkpoint_folder.h"
#include "agent/run/run_files.h"
#include "agent/run/run_folder.h"

namespace abreast::engine {

// The chief may be changing the same folder, and reports any damage that matters.
CheckpointPtr newest_in_own_folder(const PreparedJob& prepared) try {
  if (prepared.job().recovery.overwrite) return nullptr;
  const CheckpointFolder folder(Path(prepared.options.out) / run_files::kCheckpoints);
  std::optional<Checkpoint> found = folder.search([] {}, /*verifies=*/false).newest_sound;
  return found ? std::make_shared<Checkpoint>(std::move(*found)) : nullptr;
} catch (const std::filesystem::filesystem_error&) {
  return nullptr;
}

void keep_in_own_folder(const PreparedJob& prepared, WorkerGroup& group) {
  const CheckpointPtr held = group.agent().held;
  if (!held) return;
  const std::string what = fmt::format("the state of step {}", held->steps());
  try {
    const RunFolder out(prepared.options.out, prepared.job().model.save_format);
    const CheckpointFolder folder(out.checkpoints());
    const auto [there, run, damage] = folder.search([] {}, /*verifies=*/false);
    const bool is_same_run =
        there && run == held->manifest.run && there->manifest.began == held->manifest.began;
    if (is_same_run && there->steps() >= held->steps()) return;
    const bool is_taken = !is_same_run && (!folder.is_empty() || exists(out.model()));
    if (is_taken && !prepared.job().recovery.overwrite) throw bad_input("it holds another run");
    group.finish(BackgroundTask([=](const auto& tick) { folder.add(*held, is_taken, tick); }),
                 "writing a checkpoint");
    group.agent().console.say(fmt::format("note: {} is kept in {}", what, prepared.options.out));
  } catch (const Error& error) {
    group.agent().console.say(
        fmt::format("warning: {} is not kept in {}: {}", what, prepared.options.out, error.what()));
  }
}

}  // namespace abreast::engine
