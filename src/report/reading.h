#pragma once

#include "report/report.h"

namespace abreast {

// The text of a report.json. `name` is for errors.
RunReport read_report(std::string_view text, const std::string& name);

}  // namespace abreast
