#pragma once

#include "core/report/report.h"

// The report page's figures, as HTML with SVG in it. Each is empty if there is nothing to show.
namespace abreast::engine {

std::string curve_charts(const RunReport& report);
std::string link_matrix(const RunReport& report);
std::string timeline_chart(const RunReport& report);

}  // namespace abreast::engine
