#pragma once

#include <string>

#include "core/report/report.h"

namespace abreast::engine {

inline constexpr int kReportFormat = 1;

// A timeline short enough to store and to draw: neighbours of one activity and step become one
// span.
std::vector<Span> in_outline(const std::vector<Span>& spans);

std::string report_json(const RunReport& report);
// A name as a cell. It comes from a user's file, and must not become a spreadsheet's formula.
std::string csv_text(std::string text);
std::string history_csv(const RunReport& report);
// One object on one line.
std::string scores_json(const Scores& scores);

}  // namespace abreast::engine
