#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/chore.h"
#include "base/file.h"
#include "checkpoint/manifest.h"

namespace abreast {

struct Checkpoint {
  Path path;
  Manifest manifest;
  Descriptor state;
};

// A run's checkpoints. Each is a folder that gets its name only when all of it is on the disk, and
// an older one goes only after that. What else a user keeps among them is left alone.
class CheckpointFolder {
 public:
  static constexpr size_t kKept = 3;

  explicit CheckpointFolder(Path path) : path_(std::move(path)) {}

  bool is_empty() const { return list().empty(); }
  // Whether any has a manifest that Abreast wrote, be it sound or not.
  bool has_manifest() const;

  struct Search {
    std::optional<Checkpoint> newest_sound;
    std::optional<Facts> run;         // from the newest manifest that can be read
    std::vector<std::string> damage;  // of each that was passed over
  };
  Search search(const Chore::Tick& tick) const;

  // An empty file for the next one's state. It replaces any earlier draft.
  Descriptor begin_draft() const;
  void discard_draft() const;
  // Makes the draft a checkpoint. Any that is as far on or further goes, since the run has turned
  // back from it; and so do all others if the run is a new one.
  void commit(const Descriptor& draft, Manifest manifest, bool is_new_run,
              const Chore::Tick& tick) const;

 private:
  std::vector<std::pair<int64_t, Path>> list() const;  // newest first
  void discard(const Path& checkpoint) const;

  Path path_;
};

}  // namespace abreast
