#include "agent/run/progress_writer.h"

#include <poll.h>

#include "agent/run/run_files.h"
#include "base/atomic_file.h"
#include "core/report/files.h"
#include "core/report/tools.h"

namespace abreast::engine {

void ProgressWriter::update() {
  const Seconds now = group_.event_loop().now();
  if (!recorder_.planned() || (writing_ && !writing_->is_done()) || (next_ && now < *next_)) return;
  RunReport running = recorder_.report("running");
  // A long history takes long to write, and that time is taken from training.
  next_ = now + Seconds(std::max(2.0, 1e-3 * static_cast<double>(running.history.size())));
  writing_.emplace([report = std::move(running), out = folder_.path(),
                    file = folder_.progress()](const BackgroundTask::Tick&) {
    if (!run_files::is_foreign(file)) write_file(file, report_json(report));
    if (!report.history.empty()) write_events(out, tensorboard_events(report));
  });
}

ProgressWriter::~ProgressWriter() {
  if (writing_) {
    pollfd done{.fd = writing_->descriptor(), .events = POLLIN};
    for (int tries = 0; tries < 20 && !writing_->is_done(); ++tries)
      poll(&done, 1, /*timeout=*/100);
  }
  std::error_code absent;
  if (!run_files::is_foreign(folder_.progress())) remove(folder_.progress(), absent);
}

}  // namespace abreast::engine
