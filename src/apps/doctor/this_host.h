#pragma once

#include "agent/cluster/launchers.h"
#include "apps/doctor/findings.h"
#include "base/clock.h"
#include "core/hardware/host.h"

namespace abreast::engine::doctor {

// All that can be seen without running anything on a device. `patience` is for the driver and the
// name server.
void examine_host(const Host& host, const ClusterOptions& cluster, const Variables& variables,
                  Seconds patience, Findings& findings);

}  // namespace abreast::engine::doctor
