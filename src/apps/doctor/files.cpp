#include "apps/doctor/files.h"

#include <fcntl.h>
#include <re2/re2.h>
#include <unistd.h>

#include "apps/doctor/logs.h"
#include "apps/doctor/manifests.h"
#include "apps/doctor/tables.h"
#include "base/error.h"
#include "base/file.h"

namespace abreast::engine::doctor {
namespace {

// Manifests and tables need their lines. Those are made only of a piece that shows a sign of one,
// with what lies just around it.
class Excerpts {
 public:
  Excerpts(std::string file, Findings& findings) : file_(std::move(file)), findings_(findings) {}

  // An empty piece ends the file.
  void take(const std::string& next) {
    static const RE2 sign(
        R"(apiVersion|kind:|MiB|GPU\d\s+(?:X|NV|P|NODE|S)|Ready|NAME\s+GPU|cluster\\?["'])",
        RE2::Latin1);
    const bool has_sign = RE2::PartialMatch(current_, sign);
    if (has_sign && ++count_ <= kMost) {
      const size_t end = next.size() <= kAround ? next.size() : next.rfind('\n', kAround) + 1;
      const std::vector<Line> lines = lines_of(before_ + current_ + next.substr(0, end),
                                               line_ - std::ranges::count(before_, '\n'));
      read_manifests(lines, file_, findings_);
      read_tables(lines, file_, findings_);
    }
    if (has_sign && count_ == kMost + 1) findings_.add("read-in-part", {file_, line_});
    line_ += std::ranges::count(current_, '\n');
    before_ = current_.substr(current_.size() - std::min(current_.size(), kAround));
    current_ = next;
  }

 private:
  static constexpr size_t kAround = 1 << 17;
  static constexpr int kMost = 16;

  std::string file_;
  Findings& findings_;
  std::string before_;
  std::string current_;
  int64_t line_ = 1;  // at which that begins
  int count_ = 0;
};

}  // namespace

Originals examine_files(const std::vector<std::string>& paths, Findings& findings) {
  Originals originals;
  Logs logs(findings);
  std::vector<std::string> known_logs;
  for (const std::string& path : paths) {
    // A pipe will do, as from <(kubectl logs ...).
    const Descriptor file(path == "-" ? dup(STDIN_FILENO)
                                      : open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file.is_open()) throw bad_input("cannot open {}: {}", path, errno_text());
    const int64_t before = findings.total();
    PastedText text(file.get(), path);
    Excerpts excerpts(path, findings);
    logs.begin(path);
    for (bool has_ended = false; !has_ended;) {
      const std::string piece = text.next();
      logs.scan(piece);
      excerpts.take(piece);
      has_ended = piece.empty();
    }
    if (logs.has_recognised()) known_logs.push_back(path);
    if (!logs.has_recognised() && findings.total() == before)
      findings.add("unrecognised", {path}, path);
    if (std::ranges::any_of(findings.sorted(), [&](const Finding& found) {
          return found.evidence.file == path && !found.wrong_word.empty();
        }))
      originals[path] = text.original();
  }
  logs.conclude();
  const std::vector<Finding> all = findings.sorted();
  if (!known_logs.empty() && (all.empty() || all.front().severity == Severity::note))
    findings.add("no-known-cause", {known_logs.front()});
  return originals;
}

}  // namespace abreast::engine::doctor
