#pragma once

#include <string>
#include <vector>

namespace abreast::engine::doctor {

// "0,1 and 2,3", from which GPUs have a link; empty if they are all one island.
std::string islands(const std::vector<std::vector<bool>>& linked);

// "2 x Tesla T4, 1 x Tesla V100"
std::string count_alike(const std::vector<std::string>& names);

}  // namespace abreast::engine::doctor
