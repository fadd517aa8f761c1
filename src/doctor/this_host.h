#pragma once

#include "base/clock.h"
#include "cluster/host.h"
#include "cluster/launchers.h"
#include "doctor/findings.h"

namespace abreast::doctor {

// All that can be seen without running anything on a device. `patience` is for the driver and the
// name server.
void examine_host(const Host& host, const ClusterOptions& cluster, const Variables& variables,
                  Seconds patience, Findings& findings);

}  // namespace abreast::doctor
