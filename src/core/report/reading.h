#pragma once

#include "core/report/report.h"

namespace abreast::engine {

// The text of a report.json. `name` is for errors.
RunReport read_report(std::string_view text, const std::string& name);

}  // namespace abreast::engine
