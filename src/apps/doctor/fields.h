#pragma once

#include "apps/doctor/findings.h"
#include "apps/doctor/yaml.h"

namespace abreast::engine::doctor {

inline constexpr std::string_view kGpu = "nvidia.com/gpu";

bool is_known_kind(const std::string& kind);

// Checks a manifest's fields against the published schemas, and mends those that are misspelled.
void check_fields(Yaml& manifest, const std::string& file, Findings& findings);

// The same for the words that matter most, in a manifest that has lost its form.
void check_words(const std::vector<Line>& lines, const std::string& file, Findings& findings);

}  // namespace abreast::engine::doctor
