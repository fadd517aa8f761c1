#include "worker/timeline.h"

namespace abreast {
namespace {

constexpr size_t kMostMarks = 50'000;

Span span_of(const Doing& doing) {
  const std::string subject(doing.subject.begin(), std::ranges::find(doing.subject, '\0'));
  if (doing.phase == Phase::compute) return {"compute", subject, doing.step};
  if (doing.phase == Phase::input || doing.phase == Phase::own_code)
    return {"input", "", doing.step};
  CommCall call = doing.call;
  call.peer = -1;
  return {"wait", doing.phase == Phase::communication ? describe(call, {}) : "saving", doing.step};
}

}  // namespace

Timeline::Timeline(Worker& worker) : worker_(worker) {
  worker.journal.observe([this](const Doing& doing) { mark(doing); });
}

void Timeline::mark(const Doing& doing) {
  if (marks_.size() == kMostMarks) return;
  Mark& added = marks_.emplace_back(Mark{doing, std::chrono::steady_clock::now()});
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
    Span& span = traced.spans.emplace_back(span_of(marks_[i].doing));
    span.begin = seconds(marks_[i]);
    span.seconds = std::max(0.0, seconds(marks_[i + 1]) - span.begin);
  }
  if (!traced.spans.empty()) worker_.send(traced);
}

}  // namespace abreast
