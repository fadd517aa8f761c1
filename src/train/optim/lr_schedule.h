#pragma once

#include <functional>

#include "core/graph/settings.h"

namespace abreast::engine {

// The learning rate after so many updates.
using RateSchedule = std::function<double(int64_t)>;

// One of Keras' LearningRateSchedule classes.
RateSchedule read_schedule(Settings settings);

}  // namespace abreast::engine
