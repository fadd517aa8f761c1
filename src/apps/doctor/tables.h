#pragma once

#include "apps/doctor/findings.h"
#include "apps/doctor/pasted_text.h"

namespace abreast::engine::doctor {

// Reads whatever these lines have of nvidia-smi, `nvidia-smi topo -m`, `kubectl get nodes` and
// TF_CONFIG.
void read_tables(const std::vector<Line>& lines, const std::string& file, Findings& findings);

}  // namespace abreast::engine::doctor
