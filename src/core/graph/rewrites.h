#pragma once

#include <map>
#include <string>
#include <vector>

namespace abreast::engine {

// How a model's graph is changed before it is profiled. Plans and profiles refer to the nodes that
// result, so both record this.
struct Rewrites {
  std::vector<std::string> kept_apart;  // layers that are not fused with the one before
  std::map<std::string, int> splits;    // layers that are cut into this many runs of columns

  bool traced = false;  // a user's module is traced into its layers, and not run whole

  bool operator==(const Rewrites&) const = default;
};

}  // namespace abreast::engine
