#pragma once

#include <abreast/command.h>

#include <nlohmann/json.hpp>

#include "common/files.h"
#include "common/parallel.h"

namespace recipes {

// Leaves out bad samples. It runs once, before any worker starts, so all workers get the same list.
struct SampleFilter {
  abreast::Flag flag() { return {"strict", &is_strict, "", "Make a bad sample an error"}; }

  // Returns the results of load(0) to load(count - 1). A sample for which `load` throws BadInput is
  // reported and left out, or is an error with --strict.
  template <typename Load>
  auto keep_valid(const std::string& source, int64_t count, const Load& load) const {
    using Sample = std::invoke_result_t<Load, int64_t>;
    std::vector<std::optional<Sample>> found(count);
    run(source, count, [&](int64_t i) { found[i] = load(i); });
    std::vector<Sample> good;
    for (std::optional<Sample>& sample : found) {
      if (sample) good.push_back(std::move(*sample));
    }
    return good;
  }

  bool is_strict = false;

 private:
  void run(const std::string& source, int64_t count,
           const std::function<void(int64_t)>& load) const;
};

// Returns a checksum of the samples for Preparation::facts. It ignores each sample's "path", which
// may differ between hosts.
std::string fingerprint(nlohmann::json samples);

}  // namespace recipes
