#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/supervisor/protocol.h"
#include "base/clock.h"
#include "base/frames.h"

namespace abreast::engine {

// The supervisor at the other end of a connection. Each end speaks several times a second, so
// silence means that the other, or the way to it, has gone.
class Peer {
 public:
  Peer(FrameStream stream, Seconds now, Seconds longest_silence);

  void send(const AgentMessage& message) { stream_.send(encode(message)); }
  // As chunks, and then `after`. Other messages overtake it, so that a large file holds up none.
  void send_file(int descriptor, AgentMessage after);
  void cancel_file() { transfer_.reset(); }
  bool is_sending_file() const { return transfer_.has_value(); }

  pollfd interest() const;
  std::vector<AgentMessage> pump(Seconds now);
  // Why it must be given up, if it must.
  const std::optional<std::string>& loss() const { return loss_; }
  // Of files, in either direction.
  int64_t chunks() const { return chunks_; }

 private:
  struct PendingTransfer {
    Descriptor file;
    AgentMessage after;
    int64_t sent = 0;
  };

  void feed_file();

  FrameStream stream_;
  Seconds longest_silence_;
  Seconds last_heard_;
  Seconds last_spoken_;
  std::optional<PendingTransfer> transfer_;
  std::optional<std::string> loss_;
  int64_t chunks_ = 0;
};

}  // namespace abreast::engine
