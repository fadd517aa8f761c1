#pragma once

#include <string_view>

#include "agent/cluster/launchers.h"

namespace abreast::engine {

// The chief (or master) and the workers are the job's tasks, in that order.
Cluster read_tf_config(std::string_view text);

}  // namespace abreast::engine
