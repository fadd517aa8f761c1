#include "agent/supervisor/peer.h"

#include "base/text.h"

namespace abreast::engine {

Peer::Peer(FrameStream stream, Seconds now, Seconds longest_silence)
    : stream_(std::move(stream)),
      longest_silence_(longest_silence),
      last_heard_(now),
      last_spoken_(now) {
  stream_.limit_frames(uint64_t{1} << 30);
}

void Peer::send_file(int descriptor, AgentMessage after) {
  transfer_.emplace(duplicate(descriptor), std::move(after));
}

pollfd Peer::interest() const {
  pollfd interest = stream_.interest();
  if (transfer_) interest.events |= POLLOUT;
  return interest;
}

void Peer::feed_file() {
  constexpr int64_t kChunkBytes = 256 << 10;
  for (int count = 0; count < 16 && transfer_ && !stream_.has_unsent(); ++count) {
    Chunk chunk{.offset = transfer_->sent};
    chunk.bytes.resize(std::min(kChunkBytes, file_size(transfer_->file.get()) - chunk.offset));
    if (chunk.bytes.empty()) {
      send(std::exchange(transfer_, std::nullopt)->after);
      return;
    }
    read_at(transfer_->file.get(), chunk.offset, chunk.bytes, "a file for another host");
    transfer_->sent += std::ssize(chunk.bytes);
    ++chunks_;
    send(std::move(chunk));
  }
}

std::vector<AgentMessage> Peer::pump(Seconds now) {
  if (now - last_spoken_ > Seconds(0.2) && !stream_.has_unsent()) {
    last_spoken_ = now;
    send(KeepAlive{});
  }
  if (stream_.pump()) last_heard_ = now;
  feed_file();

  std::vector<AgentMessage> messages;
  try {
    while (const std::optional<std::string> frame = stream_.next()) {
      AgentMessage message = decode_agent_message(*frame);
      if (std::holds_alternative<Chunk>(message)) ++chunks_;
      if (!std::holds_alternative<KeepAlive>(message)) messages.push_back(std::move(message));
    }
  } catch (const std::exception&) {
    loss_ = "it sent something that this build of Abreast cannot read";
  }
  if (!loss_ && !stream_.is_open()) loss_ = "its connection closed";
  if (!loss_ && now - last_heard_ >= longest_silence_) {
    loss_ = "nothing has come from it for " + format_seconds((now - last_heard_).count());
  }
  return messages;
}

}  // namespace abreast::engine
