#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/supervisor/checkpoint.h"
#include "base/background_task.h"

namespace abreast::engine {

// A run's checkpoints. Each is a folder that gets its name only when all of it is on the disk, and
// an older one goes only after that. What else a user keeps among them is left alone.
class CheckpointFolder {
 public:
  static constexpr size_t kKept = 3;

  explicit CheckpointFolder(Path path) : path_(std::move(path)) {}

  bool is_empty() const { return list().empty(); }
  // Whether any checkpoint has a manifest that Abreast wrote, even a damaged one.
  bool has_manifest() const;

  struct Search {
    std::optional<Checkpoint> newest_sound;
    std::optional<Facts> run;         // from the newest manifest that can be read
    std::vector<std::string> damage;  // of each that was passed over
  };
  // Unless it `verifies`, it reads only manifests, and a damaged state passes for sound.
  Search search(const BackgroundTask::Tick& tick, bool verifies = true) const;

  // Returns an empty file for the next checkpoint's tensors. It replaces any earlier staging file.
  Descriptor begin_staging() const;
  void discard_staging() const;
  // Makes the staging file a checkpoint. It deletes any checkpoint of the same or a later step,
  // since the run has gone back from those, and all others if the run is a new one.
  void commit(const Descriptor& staging_file, Manifest manifest, bool is_new_run,
              const BackgroundTask::Tick& tick) const;
  // The same, for one that is complete in a file elsewhere.
  void add(const Checkpoint& checkpoint, bool is_new_run, const BackgroundTask::Tick& tick) const;

 private:
  std::vector<std::pair<int64_t, Path>> list() const;  // newest first
  void discard(const Path& checkpoint) const;

  Path path_;
};

}  // namespace abreast::engine
