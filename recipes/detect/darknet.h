#pragma once

#include "detect/network.h"

namespace recipes::detect {

using Arrays = std::map<std::string, at::Tensor>;

// A .weights file has no names or shapes. Its size tells how many classes it is for, or else where
// it ends, as darknet53.conv.74 does with the backbone.
Arrays read_darknet(const Path& path, const std::string& preset);

// Writes PREFIX.weights, PREFIX.cfg and PREFIX.names.
void write_darknet(const Path& prefix, const ModelConfig& config, const Arrays& arrays);

}  // namespace recipes::detect
