#include "core/job/worker_status.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {

std::string describe(const CommCall& call, const std::vector<std::string>& names) {
  constexpr std::array kNames{"connect",    "all_reduce", "reduce_scatter",
                              "all_gather", "broadcast",  "exchange"};
  std::string text = kNames.at(static_cast<size_t>(call.kind));
  if (call.bytes > 0) text += " of " + format_bytes(call.bytes);
  if (call.peer >= 0) text += (call.is_collective() ? " from " : " with ") + names.at(call.peer);
  return text;
}

std::string describe(const WorkerStatus& status, const std::vector<std::string>& names) {
  if (status.backlog == Backlog::compute) return "running a kernel on its device";
  const auto& [step, phase, call, letters] = status.phase_info;
  if (phase == Phase::communication) return "in " + describe(call, names);
  if (status.backlog == Backlog::communication) return "in a transfer on its device";
  if (phase == Phase::input) return "waiting for input";
  if (phase == Phase::user_code) return "running the program's own code";
  if (phase == Phase::saving) return "saving";
  const std::string subject(letters.begin(), std::ranges::find(letters, '\0'));
  if (phase == Phase::compute) return subject.empty() ? "computing" : "computing '" + subject + "'";
  return subject.empty() ? "starting" : subject;
}

}  // namespace abreast::engine
