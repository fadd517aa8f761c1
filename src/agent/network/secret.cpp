#include "agent/network/secret.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "agent/network/tls.h"
#include "base/error.h"
#include "base/socket.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr const char* kSetIt =
    "set ABREAST_TOKEN to the same long random text on every host, or ABREAST_TOKEN_FILE to a file "
    "that holds one";

std::string read_secret(const Path& path) {
  const std::string text = decode_text(Mapping(open_input(path).get()).bytes());
  if (trim(text).empty()) throw bad_input("{} holds no secret", path.string()).with_hint(kSetIt);
  return std::string(trim(text));
}

// All the tasks of a job may come here at once. A link is made by one of them alone, even on NFS.
void make_token_file(const Path& path) {
  std::error_code problem;
  create_directories(path.parent_path(), problem);
  const Path draft = path.string() + "." + random_text(8);
  const Descriptor file(open(draft.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600));
  if (file.is_open()) write_at(file.get(), 0, random_text(24) + '\n', draft.string());
  const bool is_there = file.is_open() && fsync(file.get()) == 0 &&
                        (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const std::string reason = errno_text();
  remove(draft, problem);
  if (!is_there)
    throw bad_input("cannot keep a secret in {}: {}", path.string(), reason).with_hint(kSetIt);
}

std::string users_secret(const Variables& variables) {
  const Path path = state_folder(variables) / "token";
  if (std::error_code absent; !exists(path, absent)) make_token_file(path);
  struct stat status = {};
  if (stat(path.c_str(), &status) == 0 && (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw bad_input("other users may have read the secret in {}", path.string())
        .with_hint("delete that file, and a new one is made");
  }
  return read_secret(path);
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("%+,-./:=@_").find(letter) != std::string::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word)
    quoted += letter == '\'' ? std::string(R"('\'')") : std::string{letter};
  return quoted + "'";
}

std::string instructions(const std::string& secret, std::vector<std::string> command) {
  for (size_t i = 0; i < command.size(); ++i) {
    if (command[i].starts_with("--host-rank=")) command[i] = "--host-rank=1";
    if (i > 0 && command[i - 1] == "--host-rank") command[i] = "1";
  }
  std::ranges::transform(command, command.begin(), shell_word);
  return fmt::format(
      "note: the other hosts need this job's secret; run this on each, with its own host rank:\n"
      "  {}={} {}",
      kTokenVariable, secret, fmt::join(command, " "));
}

}  // namespace

Secret find_secret(const Cluster& cluster, const Variables& variables,
                   const std::vector<std::string>& command) {
  const auto variable = [&](const char* name) {
    return std::string(variables.contains(name) ? trim(variables.at(name)) : "");
  };
  const std::string token = variable(kTokenVariable);
  const std::string file = variable(kTokenFileVariable);
  if (!token.empty() && !file.empty())
    throw bad_input("set {} or {}, but not both", kTokenVariable, kTokenFileVariable);
  if (!token.empty()) return {token};
  if (!file.empty()) return {read_secret(file)};

  const bool is_local = std::ranges::all_of(cluster.coordinator, [](const Endpoint& endpoint) {
    return endpoint.host == "localhost" || is_loopback(endpoint.host);
  });
  // The launchers that start several tasks on a host are those of clusters with a shared home.
  if (is_local || cluster.tasks_share_hosts) return {users_secret(variables)};
  const bool is_by_hand = cluster.launcher == "--coordinator";
  if (!is_by_hand || cluster.rank != 0) {
    throw bad_input("a job that spans hosts needs a secret, and {} is not set", kTokenVariable)
        .with_hint(is_by_hand ? "use the command that the chief prints" : kSetIt);
  }
  // A chief that is started again must come to the same one.
  const std::string secret =
      derive_key(users_secret(variables), cluster.coordinator.front().text());
  return {secret, instructions(secret, command)};
}

}  // namespace abreast::engine
