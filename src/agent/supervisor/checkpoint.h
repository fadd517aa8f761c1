#pragma once

#include <memory>
#include <vector>

#include "base/file.h"
#include "core/hardware/host.h"
#include "core/job/messages.h"

namespace abreast::engine {

// A run's state after some step. It may be in --out, in memory, or in a temporary file. At the
// start of a run it has no step and no file.
struct Checkpoint {
  Path path;  // empty unless it is in --out
  Manifest manifest;
  Descriptor state;
  std::vector<int64_t> samples;  // by worker, if it was rescued from an attempt

  int64_t steps() const { return manifest.position.steps; }
};

using CheckpointPtr = std::shared_ptr<const Checkpoint>;

// A run that was started afresh replaces any that began before it.
bool is_newer(const Manifest& first, const Manifest& second);

// A callback stops a run after its epoch has ended, and a rerun ends that epoch again. So where
// there are callbacks, an epoch replaces the last one if it is the same.
void add_epoch(std::vector<EpochRecord>& history, std::vector<double>& seconds,
               const EpochEnded& ended, bool has_callbacks);

// The manifest of a mark, in an attempt that began at `start`.
Manifest manifest_at(const StepMark& mark, Manifest start, bool has_callbacks);

// Whether the host can keep such a checkpoint in memory, beside the one that it replaces.
bool has_room_for_state(const Host& host, int64_t bytes);

}  // namespace abreast::engine
