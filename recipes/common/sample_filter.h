#pragma once

#include <abreast/command.h>

#include <nlohmann/json.hpp>

#include "common/files.h"
#include "common/parallel.h"

namespace recipes {

// Samples are examined once, before any worker starts, so all workers get the same list.
struct SampleFilter {
  abreast::Flag flag() { return {"strict", &is_strict, "", "Make a bad sample an error"}; }

  // What examine(0) to examine(count - 1) return, less those that throw BadInput. It names them.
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

// For Preparation::facts. It leaves out each sample's "path", which may differ between hosts.
std::string fingerprint(nlohmann::json samples);

}  // namespace recipes
