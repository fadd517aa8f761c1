#pragma once

#include "core/report/report.h"

namespace abreast::engine {

// Works out from the devices' times what held a training run back. Nothing if it has no steps yet.
std::optional<RunVerdict> judge_run(const RunReport& report);

// Replaces the estimate by the ratio to a run of the same job on one device.
void measure_against(RunReport& report, const RunReport& baseline);

// "a slow device"
std::string describe_bottleneck(const RunVerdict& verdict);
// "1.8 times the speed of the best single device (estimated)"
std::string describe_speed_up(const RunVerdict& verdict);

}  // namespace abreast::engine
