#pragma once

#include <pthread.h>

#include <string>

namespace abreast::engine {

inline constexpr const char* kHelperThreadPrefix = "abreast:";

// A thread with such a name serves the engine, and never wakes the user's code of its own accord.
// So the search for a deadlock passes over it.
inline void name_helper_thread(const char* job) {
  pthread_setname_np(pthread_self(), (std::string(kHelperThreadPrefix) + job).c_str());
}

}  // namespace abreast::engine
