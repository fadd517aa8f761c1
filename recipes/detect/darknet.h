#pragma once

#include "detect/network.h"

namespace recipes::detect {

using Arrays = std::map<std::string, at::Tensor>;

// Reads a Darknet .weights file, which stores no names or shapes. The file's size shows how many
// classes it is for. For a partial file such as darknet53.conv.74, it shows the last layer.
Arrays read_darknet(const Path& path, const std::string& preset);

// Writes PREFIX.weights, PREFIX.cfg and PREFIX.names.
void write_darknet(const Path& prefix, const ModelConfig& config, const Arrays& arrays);

}  // namespace recipes::detect
