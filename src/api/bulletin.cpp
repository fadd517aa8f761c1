#include "api/bulletin.h"

#include <poll.h>

#include "base/atomic_file.h"
#include "report/files.h"
#include "report/tools.h"

namespace abreast {

void Bulletin::attend() {
  constexpr Seconds kInterval{2};
  const Seconds now = fleet_.waiting().now();
  if (!chronicle_.planned() || (writing_ && !writing_->is_done()) ||
      (last_ && now - *last_ < kInterval))
    return;
  last_ = now;
  writing_.emplace([report = chronicle_.report("running"), out = folder_.path(),
                    file = folder_.progress()](const Chore::Tick&) {
    write_file(file, report_json(report));
    if (!report.history.empty()) write_events(out, tensorboard_events(report));
  });
}

Bulletin::~Bulletin() {
  if (writing_) {
    pollfd done{.fd = writing_->descriptor(), .events = POLLIN};
    for (int tries = 0; tries < 20 && !writing_->is_done(); ++tries)
      poll(&done, 1, /*timeout=*/100);
  }
  std::error_code absent;
  remove(folder_.progress(), absent);
}

}  // namespace abreast
