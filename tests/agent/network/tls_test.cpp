#include "agent/network/tls.h"

#include <gmock/gmock.h>

#include "agent/network/handshake.h"

namespace abreast::engine::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Two ends, and all that an eavesdropper would see between them.
struct Conversation {
  Conversation(const SharedKey& clients, const SharedKey& servers)
      : client(TlsSession::Role::client, clients), server(TlsSession::Role::server, servers) {}

  void run() {
    for (int round = 0; round < 3; ++round) {
      const std::string question = client.take_output();
      is_sound &= server.read(question, server_heard);
      const std::string answer = server.take_output();
      is_sound &= client.read(answer, client_heard);
      asked += question;
      answered += answer;
    }
  }

  TlsSession client;
  TlsSession server;
  std::string asked, answered, client_heard, server_heard;
  bool is_sound = true;
};

SharedKey key_of(const std::string& job, const std::string& secret) {
  return make_credentials(job, secret, {}).key;
}

void talk(Conversation& conversation) {
  conversation.client.write("the hello");
  conversation.server.write("the weights");
  conversation.run();
}

TEST(Tls, CarriesBothWaysAndShowsNothing) {
  Conversation both(key_of("job", "secret"), key_of("job", "secret"));
  talk(both);
  EXPECT_TRUE(both.is_sound);
  EXPECT_EQ(both.server_heard, "the hello");
  EXPECT_EQ(both.client_heard, "the weights");
  for (const std::string& text : {key_of("job", "secret").key, {"secret"}, {"hello"}, {"weights"}})
    EXPECT_THAT(both.asked + both.answered, Not(HasSubstr(text)));
}

TEST(Tls, TellsAWrongSecretFromAnotherJobAndCarriesNothingForEither) {
  for (const auto& [job, secret] : {std::pair("job", "guess"), std::pair("other", "secret")}) {
    Conversation both(key_of(job, secret), key_of("job", "secret"));
    talk(both);
    EXPECT_FALSE(both.is_sound);
    EXPECT_EQ(both.server_heard + both.client_heard, "");
    EXPECT_EQ(both.client.has_wrong_key(), job == std::string("job"));
    EXPECT_EQ(both.server.has_wrong_key(), job == std::string("job"));
  }
}

TEST(Tls, RefusesAReplayAndAChangedByte) {
  Conversation both(key_of("job", "secret"), key_of("job", "secret"));
  talk(both);
  TlsSession another(TlsSession::Role::server, key_of("job", "secret"));
  std::string heard;
  EXPECT_FALSE(another.read(both.asked, heard));
  both.client.write("more");
  std::string record = both.client.take_output();
  record.back() ^= 1;
  EXPECT_FALSE(both.server.read(record, heard));
  EXPECT_EQ(heard, "");
}

TEST(Handshake, ReadsWhatItWritesAndNothingElse) {
  const Hello hello{.rank = 2, .facts = {{"--seed", "1"}}, .port = 7};
  EXPECT_EQ(read_hello(hello_text(hello))->facts, hello.facts);
  const Admission elsewhere{.kind = Admission::Kind::not_now, .chief = Endpoint{"::1", 7}};
  EXPECT_EQ(read_verdict(verdict_text(elsewhere))->chief, elsewhere.chief);
  for (const char* junk : {"", "GET / HTTP/1.1", "[]", "{}", R"({"rank": "7"})"})
    EXPECT_FALSE(read_hello(junk)) << junk;
}

}  // namespace
}  // namespace abreast::engine::testing
