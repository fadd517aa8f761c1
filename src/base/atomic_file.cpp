#include "base/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "base/error.h"

namespace abreast::engine {
namespace {

Error cannot_write(const Path& path) {
  return bad_input("cannot write {}: {}", path.string(), errno_text());
}

}  // namespace

AtomicFile::AtomicFile(Path path) : path_(std::move(path)) {
  const auto status = std::filesystem::status(path_);
  if (exists(status) && !is_regular_file(status)) {
    throw bad_input("cannot write {}: it is not a regular file", path_.string());
  }
  const Path folder = std::filesystem::absolute(path_).parent_path();
  draft_ = folder / fmt::format(".{}.{}.part", path_.filename().string(), getpid());
  // A file with no name leaves nothing behind even after SIGKILL, but NFS has no such files.
  file_ = Descriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  if (file_.is_open()) return;
  file_ = Descriptor(open(draft_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666));
  if (!file_.is_open()) throw cannot_write(path_);
  draft_exists_ = true;
}

AtomicFile::~AtomicFile() {
  if (draft_exists_) unlink(draft_.c_str());
}

void AtomicFile::commit() {
  if (fsync(file_.get()) != 0) throw cannot_write(path_);
  if (!draft_exists_ && linkat(AT_FDCWD, descriptor_path(file_.get()).c_str(), AT_FDCWD,
                               draft_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    throw cannot_write(path_);
  }
  draft_exists_ = true;
  if (std::rename(draft_.c_str(), path_.c_str()) != 0) throw cannot_write(path_);
  draft_exists_ = false;
  sync_folder(draft_.parent_path());
}

void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file(path);
  write_at(file.descriptor(), 0, bytes, path.string());
  file.commit();
}

}  // namespace abreast::engine
