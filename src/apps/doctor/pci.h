#pragma once

#include "apps/doctor/findings.h"
#include "core/hardware/host.h"

namespace abreast::engine::doctor {

// Where the GPUs sit: their NUMA nodes, lanes and bridges, and the IOMMU and ACS above them.
void examine_pci(const Host& host, Findings& findings);

}  // namespace abreast::engine::doctor
