#include "base/frames.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/error.h"

namespace abreast::engine {
namespace {

constexpr protozero::pbf_tag_type kFrameField = 1;

std::string framed(std::string_view bytes) {
  std::string frame;
  protozero::pbf_writer(frame).add_bytes(kFrameField, bytes.data(), bytes.size());
  return frame;
}

bool would_wait() {
  return errno == EAGAIN || errno == EINTR;
}

}  // namespace

void write_frame(int descriptor, std::string_view bytes) {
  const std::string frame = framed(bytes);
  for (std::string_view left = frame; !left.empty();) {
    const ssize_t written = write(descriptor, left.data(), left.size());
    if (written < 0 && errno == EINTR) continue;
    left.remove_prefix(check_system(written, "writing a message"));
  }
}

void FrameStream::send(std::string_view bytes) {
  if (cipher_) {
    cipher_->write(framed(bytes));
  } else {
    unsent_ += framed(bytes);
  }
  flush();
}

// A peer that has gone may have left messages to read, so only reading closes the stream.
void FrameStream::flush() {
  if (cipher_) unsent_ += cipher_->take_output();
  if (unsent_.empty()) return;
  const ssize_t sent =
      ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && !would_wait()) unsent_.clear();
  if (sent > 0) unsent_.erase(0, sent);
}

void FrameStream::take(std::string_view received) {
  if (!cipher_) {
    unread_ += received;
    return;
  }
  const bool is_sound = cipher_->read(received, unread_);
  flush();
  if (!is_sound) close();
}

bool FrameStream::pump() {
  flush();
  unread_.erase(0, std::exchange(taken_, 0));
  std::array<char, 1 << 16> buffer;  // NOLINT(*-member-init)
  uint64_t received = 0;
  // No more than a few megabytes at a time, so that a flood cannot keep us here.
  while (is_open() && received < std::min<uint64_t>(most_bytes_, 4 << 20)) {
    const ssize_t size = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (size < 0 && would_wait()) break;
    size > 0 ? take({buffer.data(), static_cast<size_t>(size)}) : close();
    received += std::max<ssize_t>(0, size);
  }
  return received > 0;
}

std::optional<std::string> FrameStream::next() {
  protozero::pbf_reader reader(unread_.data() + taken_, unread_.size() - taken_);
  try {
    if (!reader.next()) return std::nullopt;
    if (reader.tag() == kFrameField &&
        reader.wire_type() == protozero::pbf_wire_type::length_delimited) {
      if (const protozero::data_view frame = reader.get_view(); frame.size() <= most_bytes_) {
        taken_ = unread_.size() - reader.length();
        return frame.to_string();
      }
    }
  } catch (const protozero::end_of_buffer_exception&) {
    // The rest of the frame is on its way, unless it is too long already.
    if (unread_.size() - taken_ <= most_bytes_ + protozero::max_varint_length) return std::nullopt;
  } catch (const protozero::exception&) {  // NOLINT(bugprone-empty-catch): it is closed below
  }
  close();
  return std::nullopt;
}

pollfd FrameStream::interest() const {
  return {.fd = socket_.get(), .events = static_cast<short>(POLLIN | (has_unsent() ? POLLOUT : 0))};
}

}  // namespace abreast::engine
