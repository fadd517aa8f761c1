#pragma once

// Messages over a stream socket: each is one length-delimited field in the wire format of Protocol
// Buffers.

#include <poll.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace abreast::engine {

// Waits until all of it is written.
void write_frame(int descriptor, std::string_view bytes);

// A layer, such as TLS, between a stream's frames and its socket.
class Cipher {
 public:
  Cipher() = default;
  Cipher(const Cipher&) = delete;
  Cipher& operator=(const Cipher&) = delete;
  virtual ~Cipher() = default;

  virtual void write(std::string_view plain) = 0;
  // Adds to `plain` what these bytes complete. Returns false if the connection is of no more use.
  virtual bool read(std::string_view received, std::string& plain) = 0;
  // What it wants sent, after either of those.
  virtual std::string take_output() = 0;
};

// One end of a connection. Nothing here waits, so a peer that is stuck cannot hold us up.
class FrameStream {
 public:
  FrameStream() = default;
  explicit FrameStream(Descriptor socket, std::unique_ptr<Cipher> cipher = nullptr)
      : socket_(std::move(socket)), cipher_(std::move(cipher)) {}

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
  void take(std::string_view received);

  Descriptor socket_;
  std::unique_ptr<Cipher> cipher_;
  uint64_t most_bytes_ = uint64_t{1} << 32;
  std::string unsent_;
  std::string unread_;
  size_t taken_ = 0;  // of unread_
};

}  // namespace abreast::engine
