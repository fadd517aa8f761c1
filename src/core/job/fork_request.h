#pragma once

// What a supervisor and its fork server say to each other. The server sends its own process id, and
// then answers each request with that of a new worker.

#include <optional>
#include <string>
#include <vector>

#include "core/job/worker_env.h"

namespace abreast::engine {

// It has the server's end of the socket.
inline constexpr const char* kForkServerVariable = "ABREAST_FORK_SERVER";

struct ForkRequest {
  WorkerEnv env;                         // its descriptors travel with the request
  std::vector<std::string> environment;  // NAME=value
  std::vector<int> cores;
};

// Returns false if the server has gone.
bool send_fork_request(int socket, const ForkRequest& request);
// Returns nothing once the supervisor has gone. The caller owns the descriptors.
std::optional<ForkRequest> receive_fork_request(int socket);

}  // namespace abreast::engine
