#include "agent/supervisor/disk_watch.h"

#include "base/text.h"

namespace abreast::engine {

void DiskWatch::observe(bool has_moved) {
  const Seconds now = agent_.event_loop.now();
  if (has_moved) std::tie(last_progress_, next_warning_) = std::pair(now, kFirstWarning);
  const Seconds idle = now - last_progress_;
  const bool is_over = idle >= agent_.context.deadlines.timeout.value_or(Seconds::max()) ||
                       (SignalWatch::is_urgent() && idle > Seconds(1));
  if (!is_over && idle < next_warning_) return;
  const std::string problem =
      fmt::format("{} on {} has made no progress for {}", what_, agent_.context.resources.host_name,
                  format_seconds(idle.count()));
  if (is_over) {
    throw Error(Failure::device, "{}", problem)
        .with_hint("see whether that disk works; if it is only slow, raise --timeout");
  }
  agent_.console.say("warning: " + problem);
  next_warning_ *= 2;
}

}  // namespace abreast::engine
