#pragma once

#include <string>

#include "apps/doctor/yaml.h"

namespace abreast::engine::doctor {

// What a manifest tells its launcher. A count is 0 where it is not a plain number.
struct LaunchCounts {
  int64_t processes = 0;         // in each pod
  const Yaml* source = nullptr;  // of that
  int64_t hosts = 0;
};

// It knows torchrun, DeepSpeed and Accelerate, and the fields with which Kubeflow sets them up.
LaunchCounts read_launch_counts(const Yaml& job_spec, const Yaml& container,
                                const std::string& command);

}  // namespace abreast::engine::doctor
