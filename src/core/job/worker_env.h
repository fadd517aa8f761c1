#pragma once

#include <optional>
#include <string>

namespace abreast::engine {

// How a worker finds its job. It travels in the environment, which leaves a worker's arguments to
// whatever program it is.
struct WorkerEnv {
  static constexpr const char* kVariable = "ABREAST_WORKER";
  // This prefix names a spare copy of CUDA_VISIBLE_DEVICES. A script that sets that variable does
  // so again in each worker, which would put them all on one card.
  static constexpr const char* kSpare = "ABREAST_SPARE_";

  int id = 0;
  // Inherited descriptors.
  int job = -1;
  int channel = -1;
  int heartbeat = -1;
  int shared = -1;  // an empty file that all workers of one supervisor have

  std::string text() const;
  static std::optional<WorkerEnv> from_environment();
};

}  // namespace abreast::engine
