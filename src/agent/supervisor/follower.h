#pragma once

#include "agent/supervisor/agent.h"

namespace abreast::engine {

// Finds the chief and shakes hands. It tries until the deadline, and then throws the last thing
// that stood in the way.
Welcome join_chief(Agent& agent, Seconds deadline);

// Starts workers as the chief says, and relays their events. Returns true when the job has
// finished, and throws the chief's error if it has failed. If the chief is lost, it halts the
// workers, keeps the state that they had, and returns false.
bool follow(Agent& agent, Welcome welcome);

}  // namespace abreast::engine
