#pragma once

#include <optional>
#include <string>

namespace abreast {

// How a worker finds its job. It travels in the environment, which leaves a worker's arguments to
// whatever program it is.
struct Ticket {
  static constexpr const char* kVariable = "ABREAST_WORKER";
  // Put before CUDA_VISIBLE_DEVICES, it names a spare copy. A script that sets that variable does
  // so again in each worker, which would put them all on one card.
  static constexpr const char* kSpare = "ABREAST_SPARE_";

  int id = 0;
  // Inherited descriptors.
  int job = -1;
  int line = -1;
  int journal = -1;
  int shared = -1;  // an empty file that all workers of one supervisor have

  std::string text() const;
  static std::optional<Ticket> from_environment();
};

}  // namespace abreast
