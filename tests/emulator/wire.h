#pragma once

// How NCCL's ranks reach each other: through files, with one channel for each pair, whatever the
// communicator. NCCL needs any two ranks to make their common calls in one order, across
// communicators too, and a single channel is what shows when they do not.

#include <exception>
#include <string>
#include <vector>

namespace emulator {

// One card in one process.
struct Endpoint {
  int process = 0;
  int card = 0;

  auto operator<=>(const Endpoint&) const = default;
};

// What one call has to do with one peer.
struct Transfer {
  Endpoint peer;
  std::string call;      // such as "ncclSend of 8 bytes in communicator 1f.0"
  std::string matches;   // the call that the peer must make
  std::string sent;      // the bytes for it
  std::string received;  // and from it
};

// Carries out the transfers of one group of calls, which make progress together. Nothing is
// buffered: each ends only once the peer has begun its side. Returns false, after reporting the
// violation, if a peer is in calls that can never match.
bool carry_out(const Endpoint& own, const std::vector<Transfer*>& transfers);

// Ends every wait, now and until resume(), with Aborted.
struct Aborted : std::exception {};
void abort_waits();
// After an abort, this closes all channels.
void resume();
// Does nothing if the pair has a channel. Its two ends must give the same name.
void open_channel(const Endpoint& own, const Endpoint& peer, const std::string& name);

// A file that is whole once it is there. Reading waits for it.
void publish(const std::string& name, const std::string& bytes);
std::string await(const std::string& name);

}  // namespace emulator
