#pragma once

#include "core/report/report.h"

namespace abreast::engine {

// One file, with no script, that asks the network for nothing.
std::string report_html(const RunReport& report);

}  // namespace abreast::engine
