#pragma once

#include <cstdint>
#include <vector>

#include "core/plan/cost_model.h"

namespace abreast::engine {

// Which devices each stage is on.
struct Layout {
  std::vector<Group> groups;
  std::vector<int64_t> cuts;  // where placement has fixed them; otherwise empty
};

// 1, 2, 3, 4, 6, 8, 12 and so on, and last of all `limit`.
std::vector<int64_t> geometric_sizes(int64_t limit);

// The layouts worth trying. With up to four devices that is all there are. With more, it is the
// fastest few and the nearest few, each cut into stages in both directions: replicas side by side,
// which keeps gradients on the fast links, or stages side by side, which keeps activations there.
std::vector<Layout> free_layouts(const CostModel& model);

}  // namespace abreast::engine
