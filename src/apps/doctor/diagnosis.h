#pragma once

#include "agent/run/preparation.h"
#include "apps/doctor/output.h"

namespace abreast::engine {

// `abreast doctor`: of these files, or else of this host and its links. Under a launcher the links
// span the hosts, and only the chief has their times.
doctor::Diagnosis diagnose(const std::vector<std::string>& files, const Options& options,
                           const Environment& environment);

}  // namespace abreast::engine
