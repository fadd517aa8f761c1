#pragma once

// TCP over IPv4 and IPv6. Addresses are numeric text.

#include <string>
#include <vector>

#include "base/endpoint.h"
#include "base/file.h"

namespace abreast::engine {

// This asks a name server, and may take long. Throws if the name has no address.
std::vector<std::string> resolve(const std::string& host);
bool is_loopback(const std::string& address);

// On loopback alone if `host` spells that, and otherwise on every interface: what a host's own name
// resolves to there is often not what others reach it by. Port 0 is any. After a failure the result
// is closed, and errno says why.
Descriptor listen_at(const Endpoint& endpoint);
// Closed if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);
// Returns at once. The socket can be written to when the attempt has ended.
Descriptor begin_connecting(const Endpoint& numeric);
// An errno, or 0.
int connection_problem(const Descriptor& socket);

Endpoint own_end(int socket);
Endpoint far_end(int socket);
// The bytes that this process's open TCP connections have carried so far.
int64_t tcp_traffic();
// The interface that has this address, or nothing.
std::string interface_of(const std::string& address);

}  // namespace abreast::engine
