#pragma once

#include "core/report/report.h"

// A run in other tools' formats.
namespace abreast::engine {

// The history, as a TensorBoard event file. That of a longer history begins with the same bytes.
std::string tensorboard_events(const RunReport& report);

// The devices' timelines in Chrome's trace format, which Perfetto opens.
std::string trace_json(const RunReport& report);

}  // namespace abreast::engine
