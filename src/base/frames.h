#pragma once

// Messages over a stream socket: each is one length-delimited field in the wire format of Protocol
// Buffers.

#include <poll.h>

#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace abreast::engine {

// Waits until all of it is written.
void write_frame(int descriptor, std::string_view bytes);

// One end of a connection. Nothing here waits, so a peer that is stuck cannot hold us up.
class FrameStream {
 public:
  FrameStream() = default;
  explicit FrameStream(Descriptor socket) : socket_(std::move(socket)) {}

  // A longer frame, or anything that is not a frame, closes the stream.
  void limit_frames(uint64_t bytes) { most_bytes_ = bytes; }
  void send(std::string_view bytes);
  // Writes and reads what the socket allows. Returns whether anything came.
  bool pump();
  // Frames that came before the stream closed can still be taken.
  std::optional<std::string> next();

  void close() { socket_ = Descriptor(); }
  bool is_open() const { return socket_.is_open(); }
  bool has_unsent() const { return !unsent_.empty(); }
  int descriptor() const { return socket_.get(); }
  // What to poll for before the next pump().
  pollfd interest() const;

 private:
  void flush();

  Descriptor socket_;
  uint64_t most_bytes_ = uint64_t{1} << 32;
  std::string unsent_;
  std::string unread_;
  size_t taken_ = 0;  // of unread_
};

}  // namespace abreast::engine
