#pragma once

#include "apps/doctor/findings.h"
#include "apps/doctor/pasted_text.h"

namespace abreast::engine::doctor {

// Judges each manifest among these lines, as it will be once its misspellings are mended.
void read_manifests(const std::vector<Line>& lines, const std::string& file, Findings& findings);

}  // namespace abreast::engine::doctor
