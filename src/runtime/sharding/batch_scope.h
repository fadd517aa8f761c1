#pragma once

#include <thread>

#include "runtime/sharding/partition.h"

namespace abreast::engine::sharding {

// Says which batch the user's code is working on. A layer can then divide a plain input that has a
// row for each sample, such as a GAN's noise. That never changes a result.
class BatchScope {
 public:
  // A null partition suspends the scope around it.
  explicit BatchScope(PartitionPtr partition);
  BatchScope(const BatchScope&) = delete;
  BatchScope& operator=(const BatchScope&) = delete;
  ~BatchScope();

  // It is null in other threads, apart from autograd's, which may recompute a forward pass.
  static PartitionPtr current();
  // The same, if a layer may divide a plain input by it. Without gradients it may not, since a
  // script may well run its model in one worker alone then, as to draw a few pictures.
  static PartitionPtr for_plain_inputs();

 private:
  PartitionPtr outer_;
  std::thread::id outer_thread_;
};

}  // namespace abreast::engine::sharding
