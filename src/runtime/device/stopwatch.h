#pragma once

#include <c10/core/Device.h>

#include <vector>

namespace abreast::engine {

// Seconds since some fixed time, read once the device has done all that is queued.
double wall_seconds(c10::Device device);

// The same, but on a single core it counts only the time for which this thread ran. A neighbour's
// time slices would hit a short measurement wholly or not at all, so they are measured separately,
// as the device's speed.
double work_seconds(c10::Device device);

double median(std::vector<double> values);

}  // namespace abreast::engine
