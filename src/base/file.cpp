#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

struct stat status_of(int descriptor) {
  struct stat status = {};
  check_system(fstat(descriptor, &status), "fstat");
  return status;
}

}  // namespace

Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

Descriptor open_input(const Path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.is_open()) throw bad_input("cannot open {}: {}", path.string(), errno_text());
  const auto mode = status_of(file.get()).st_mode;
  if (!S_ISREG(mode)) {
    throw bad_input("{} is {}, not a regular file", path.string(),
                    S_ISDIR(mode) ? "a folder" : "a pipe or device");
  }
  return file;
}

Descriptor anonymous_file(const char* label) {
  return Descriptor(check_system(memfd_create(label, MFD_CLOEXEC), "memfd_create"));
}

Descriptor scratch_file(const Path& folder) {
  std::string path = folder / ".abreast-XXXXXX";
  Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.is_open()) throw bad_input("cannot write in {}: {}", folder.string(), errno_text());
  unlink(path.c_str());
  return file;
}

Descriptor temporary_file() {
  return scratch_file(std::filesystem::temp_directory_path());
}

void check_room(int descriptor, int64_t bytes, std::string_view what) {
  struct statvfs disk = {};
  if (fstatvfs(descriptor, &disk) != 0 || disk.f_blocks == 0) return;  // it does not say
  const auto room = static_cast<int64_t>(disk.f_bavail * disk.f_frsize);
  if (bytes <= room) return;
  throw bad_input("{} needs {} in {}, which has {}", what, format_bytes(bytes),
                  std::filesystem::temp_directory_path().string(), format_bytes(room))
      .with_hint("set TMPDIR to a folder on a larger disk");
}

std::pair<Descriptor, Descriptor> make_pipe() {
  std::array<int, 2> ends{};
  check_system(pipe2(ends.data(), O_CLOEXEC), "pipe2");
  std::pair<Descriptor, Descriptor> pipe(ends[0], ends[1]);
  never_block(pipe.first);
  return pipe;
}

std::pair<Descriptor, Descriptor> make_socket_pair() {
  std::array<int, 2> ends{};
  check_system(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

void never_block(const Descriptor& descriptor) {
  check_system(fcntl(descriptor.get(), F_SETFL, O_NONBLOCK), "fcntl");
}

Descriptor duplicate(int descriptor) {
  return Descriptor(check_system(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "fcntl"));
}

std::string descriptor_path(int descriptor) {
  return fmt::format("/proc/self/fd/{}", descriptor);
}

std::string shared_path(int descriptor) {
  // Not getpid(): /proc may be that of an outer namespace.
  return fmt::format("/proc/{}/fd/{}", std::filesystem::read_symlink("/proc/self").string(),
                     descriptor);
}

int64_t file_size(int descriptor) {
  return status_of(descriptor).st_size;
}

void write_at(int descriptor, int64_t offset, std::string_view bytes, std::string_view name) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw bad_input("cannot write {}: {}", name, errno_text());
    bytes.remove_prefix(written);
    offset += written;
  }
}

void read_at(int descriptor, int64_t offset, std::span<char> bytes, std::string_view name) {
  while (!bytes.empty()) {
    const ssize_t size = pread(descriptor, bytes.data(), bytes.size(), offset);
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) throw bad_input("cannot read {}: {}", name, errno_text());
    if (size == 0) throw bad_input("{} is truncated", name);
    bytes = bytes.subspan(size);
    offset += size;
  }
}

void sync_folder(const Path& folder) {
  const Descriptor names(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (names.is_open() && fsync(names.get()) != 0 && (errno == EIO || errno == ENOSPC)) {
    throw bad_input("cannot write {}: {}", folder.string(), errno_text());
  }
}

bool copy_to_file(const std::function<int64_t(char*, size_t)>& read, int descriptor,
                  std::string_view name) {
  std::string chunk(1 << 18, '\0');
  for (int64_t offset = 0;;) {
    const int64_t size = read(chunk.data(), chunk.size());
    if (size <= 0) return size == 0;
    write_at(descriptor, offset, std::string_view(chunk).substr(0, size), name);
    offset += size;
  }
}

std::optional<std::string> read_text(const Path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

Mapping::Mapping(int descriptor, Access access) : size_(file_size(descriptor)) {
  if (size_ == 0) return;
  const int protection = access == Access::read ? PROT_READ : PROT_READ | PROT_WRITE;
  void* address = mmap(nullptr, size_, protection,
                       access == Access::copy ? MAP_PRIVATE : MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {
    throw Error(Failure::memory, "cannot map {} into memory: {}",
                format_bytes(static_cast<int64_t>(size_)), errno_text());
  }
  data_ = static_cast<char*>(address);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace abreast::engine
