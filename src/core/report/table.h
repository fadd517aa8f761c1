#pragma once

#include <string>

#include "core/report/report.h"

namespace abreast::engine {

// "loss 0.4312  accuracy 0.8421"
std::string format_scores(const Scores& scores);

// Its name, with its host if the run has several.
std::string device_label(const RunReport& report, const DeviceRecord& device);

// Each device's samples, times and peak memory, a line for the whole job, and the verdict.
std::string device_table(const RunReport& report);

}  // namespace abreast::engine
