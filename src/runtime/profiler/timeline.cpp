#include "runtime/profiler/timeline.h"

namespace abreast::engine {
namespace {

constexpr size_t kMostMarks = 50'000;

Span span_of(const PhaseInfo& phase_info) {
  const std::string subject(phase_info.subject.begin(),
                            std::ranges::find(phase_info.subject, '\0'));
  if (phase_info.phase == Phase::compute) return {"compute", subject, phase_info.step};
  if (phase_info.phase == Phase::input || phase_info.phase == Phase::user_code)
    return {"input", "", phase_info.step};
  CommCall call = phase_info.call;
  call.peer = -1;
  return {"wait", phase_info.phase == Phase::communication ? describe(call, {}) : "saving",
          phase_info.step};
}

}  // namespace

Timeline::Timeline(Worker& worker) : worker_(worker) {
  worker.heartbeat.observe([this](const PhaseInfo& phase_info) { mark(phase_info); });
}

void Timeline::mark(const PhaseInfo& phase_info) {
  if (marks_.size() == kMostMarks) return;
  Mark& added = marks_.emplace_back(Mark{phase_info, std::chrono::steady_clock::now()});
  if (!worker_.device.is_cpu()) added.event = record_event(worker_.device);
}

void Timeline::tell() {
  mark({});
  if (marks_.back().event) marks_.back().event->synchronize();
  const auto seconds = [&](const Mark& to) {
    const Mark& first = marks_.front();
    return to.event ? first.event->elapsedTime(*to.event) / 1000
                    : std::chrono::duration<double>(to.time - first.time).count();
  };
  Traced traced;
  for (size_t i = 0; i + 1 < marks_.size(); ++i) {
    Span& span = traced.spans.emplace_back(span_of(marks_[i].phase_info));
    span.begin = seconds(marks_[i]);
    span.seconds = std::max(0.0, seconds(marks_[i + 1]) - span.begin);
  }
  if (!traced.spans.empty()) worker_.send(traced);
}

}  // namespace abreast::engine
