#pragma once

#include <optional>
#include <string>

#include "base/atomic_file.h"

namespace abreast::engine {

// Records which routes have failed on some hardware. Trying a broken one can hang a card, or the
// whole machine, so an attempt is written to the disk before it is made, and only success erases
// it. The job that is making the attempt holds a lock on its file, and any file without a lock
// stands for a failure.
class LinkHistory {
 public:
  // $XDG_STATE_HOME/abreast/links, or that under ~/.local/state.
  static Path usual_folder();

  LinkHistory(Path folder, std::string hardware)
      : folder_(std::move(folder)), hardware_(std::move(hardware)) {}

  const Path& folder() const { return folder_; }
  // Why it failed, if it has.
  std::optional<std::string> failure(const std::string& route) const;
  void forget_all() const;

  void begin_attempt(const std::string& route);
  // It passed, or it ended for another reason.
  void withdraw_attempt();
  void note_failure(const std::string& route, const std::string& reason);

 private:
  std::vector<Path> records(const std::string& prefix) const;
  std::string prefix_of(const std::string& route) const;
  Path write_record(const std::string& route, const std::string& reason, Descriptor* lock) const;

  Path folder_;
  std::string hardware_;
  Path attempt_;
  Descriptor lock_;
};

}  // namespace abreast::engine
