#pragma once

#include <optional>

#include "api/chronicle.h"
#include "api/run_folder.h"
#include "base/chore.h"
#include "supervisor/fleet.h"

namespace abreast {

// Keeps a run's progress in its folder, for `abreast report` and TensorBoard, for as long as it
// lives. A disk that is slow or full only makes it late.
class Bulletin {
 public:
  Bulletin(const RunFolder& folder, Fleet& fleet, const Chronicle& chronicle)
      : folder_(folder), fleet_(fleet), chronicle_(chronicle) {}
  Bulletin(const Bulletin&) = delete;
  Bulletin& operator=(const Bulletin&) = delete;
  ~Bulletin();

  void attend();

 private:
  const RunFolder& folder_;
  Fleet& fleet_;
  const Chronicle& chronicle_;
  std::optional<Seconds> next_;
  std::optional<Chore> writing_;
};

}  // namespace abreast
