#pragma once

#include <string>

#include "agent/cluster/launchers.h"

namespace abreast::engine {

inline constexpr const char* kTokenVariable = "ABREAST_TOKEN";
inline constexpr const char* kTokenFileVariable = "ABREAST_TOKEN_FILE";

struct Secret {
  std::string text;
  // If the chief has made it up, this tells the user how to start the other hosts.
  std::string instructions;
};

// The secret of a job of several tasks. It throws if there is none, and none can be made that the
// other tasks could have too. `command` is the one that started this process.
Secret find_secret(const Cluster& cluster, const Variables& variables,
                   const std::vector<std::string>& command);

}  // namespace abreast::engine
