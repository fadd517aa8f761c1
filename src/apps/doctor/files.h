#pragma once

#include <map>
#include <string>
#include <vector>

#include "apps/doctor/findings.h"

namespace abreast::engine::doctor {

// The text of each that a patch could apply to, by name.
using Originals = std::map<std::string, std::string>;

// Reads them together, in bounded memory. "-" is standard input. It opens nothing that they name.
Originals examine_files(const std::vector<std::string>& paths, Findings& findings);

}  // namespace abreast::engine::doctor
