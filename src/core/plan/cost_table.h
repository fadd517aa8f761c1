#pragma once

#include <cstdint>
#include <vector>

#include "base/shape.h"
#include "core/plan/profile.h"

namespace abreast::engine {

// One kind of device's costs for any run of nodes at any batch size, in constant time. It draws
// straight lines between the measured sizes, and carries the last line on.
class CostTable {
 public:
  struct Cost {
    double forward_seconds = 0;
    double backward_seconds = 0;
    double kept_bytes = 0;
    double scratch_bytes = 0;
  };

  // `bypass_bytes`: for each node, the bytes of one sample that other values hold while it runs.
  CostTable(const DeviceKind& kind, const std::vector<double>& bypass_bytes);

  Cost of(Range nodes, int64_t samples) const;

 private:
  struct AtSize {
    std::vector<Cost> sums;                    // of the nodes before each place
    std::vector<std::vector<double>> scratch;  // [k][i]: the most in the 2^k nodes from i on

    Cost of(Range nodes) const;
  };

  std::vector<int64_t> sizes_;
  std::vector<AtSize> at_sizes_;
};

}  // namespace abreast::engine
