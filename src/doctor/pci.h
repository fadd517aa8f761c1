#pragma once

#include "cluster/host.h"
#include "doctor/findings.h"

namespace abreast::doctor {

// Where the GPUs sit: their NUMA nodes, lanes and bridges, and the IOMMU and ACS above them.
void examine_pci(const Host& host, Findings& findings);

}  // namespace abreast::doctor
