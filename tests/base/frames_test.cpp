#include "base/frames.h"

#include <gmock/gmock.h>
#include <unistd.h>

namespace abreast::engine::testing {
namespace {

class Frames : public ::testing::Test {
 protected:
  Frames() {
    auto [ours, theirs] = make_socket_pair();
    peer = std::move(theirs);
    stream = FrameStream(std::move(ours));
  }

  std::optional<std::string> receive(std::string_view bytes) {
    EXPECT_EQ(write(peer.get(), bytes.data(), bytes.size()), std::ssize(bytes));
    stream.pump();
    return stream.next();
  }

  static std::string framed(const std::string& message) {
    const Descriptor file = anonymous_file("frame");
    write_frame(file.get(), message);
    return std::string(Mapping(file.get()).bytes());
  }

  Descriptor peer;
  FrameStream stream;
};

TEST_F(Frames, ArriveWholeHoweverTheBytesAreCut) {
  const std::vector<std::string> sent{"", "a", std::string(300, '\0')};
  std::vector<std::string> received;
  for (const std::string& message : sent) {
    for (const char byte : framed(message)) {
      if (const std::optional<std::string> frame = receive({&byte, 1})) received.push_back(*frame);
    }
  }
  EXPECT_EQ(received, sent);
  EXPECT_TRUE(stream.is_open());
}

TEST_F(Frames, AnotherProtocolClosesTheStream) {
  EXPECT_FALSE(receive("GET / HTTP/1.1\r\n\r\n"));
  EXPECT_FALSE(stream.is_open());
}

TEST_F(Frames, OneOverTheLimitClosesTheStream) {
  stream.limit_frames(100);
  EXPECT_TRUE(receive(framed(std::string(100, 'x'))));
  EXPECT_FALSE(receive(framed(std::string(101, 'x'))));
  EXPECT_FALSE(stream.is_open());
}

TEST_F(Frames, OneFarOverTheLimitIsNotAwaited) {
  stream.limit_frames(100);
  EXPECT_FALSE(receive(framed(std::string(5000, 'x')).substr(0, 200)));
  EXPECT_FALSE(stream.is_open());
}

}  // namespace
}  // namespace abreast::engine::testing
