#include "agent/supervisor/link_history.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "agent/network/tls.h"
#include "base/environment.h"
#include "base/fields.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr int kLinkRecordFormat = 1;

}  // namespace

Path LinkHistory::usual_folder() {
  return state_folder() / "links";
}

std::string LinkHistory::prefix_of(const std::string& route) const {
  std::string name = lowercase(route);
  std::ranges::replace(name, ' ', '-');
  return fmt::format("{}.{}.", hardware_, name);
}

std::vector<Path> LinkHistory::records(const std::string& prefix) const {
  std::vector<Path> found;
  std::error_code absent;
  for (const Path& path : std::filesystem::directory_iterator(folder_, absent)) {
    if (path.filename().string().starts_with(prefix)) found.push_back(path);
  }
  return found;
}

std::optional<std::string> LinkHistory::failure(const std::string& route) const {
  for (const Path& path : records(prefix_of(route))) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    const bool is_under_way =
        file.is_open() && flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    const std::optional<std::string> text = read_text(path);  // it may have passed just now
    if (is_under_way || !text) continue;
    try {
      const Json json = parse_json(*text, path.string());
      const Field record(json, path);
      record.check_format(kLinkRecordFormat);
      return record["reason"].text();
    } catch (const Error& error) {
      return error.what();
    }
  }
  return std::nullopt;
}

void LinkHistory::forget_all() const {
  for (const Path& path : records(hardware_ + '.')) remove(path);
}

Path LinkHistory::write_record(const std::string& route, const std::string& reason,
                               Descriptor* lock) const {
  std::error_code problem;
  create_directories(folder_, problem);
  if (problem) throw bad_input("cannot make {}: {}", folder_.string(), problem.message());
  Path path = folder_ / (prefix_of(route) + random_text(4) + ".json");
  AtomicFile file(path);
  write_at(file.descriptor(), 0,
           to_pretty({{"format", kLinkRecordFormat}, {"route", route}, {"reason", reason}}),
           path.string());
  if (lock != nullptr) {
    *lock = Descriptor(fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 0));
    flock(lock->get(), LOCK_EX);
  }
  file.commit();
  return path;
}

void LinkHistory::begin_attempt(const std::string& route) {
  attempt_ = write_record(route, "a job ended in the middle of testing it", &lock_);
}

void LinkHistory::withdraw_attempt() {
  if (attempt_.empty()) return;
  unlink(std::exchange(attempt_, {}).c_str());
  lock_ = Descriptor();
  sync_folder(folder_);
}

void LinkHistory::note_failure(const std::string& route, const std::string& reason) {
  write_record(route, reason, nullptr);
  withdraw_attempt();
}

}  // namespace abreast::engine
