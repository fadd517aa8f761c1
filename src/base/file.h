#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace abreast::engine {

using Path = std::filesystem::path;

// Owns a file descriptor. It is closed on exec unless a supervisor hands it down.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  bool is_open() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// Opens a user's regular file for reading, or says why it cannot.
Descriptor open_input(const Path& path);

// A file in memory with no name, which therefore cannot outlive the processes that use it.
Descriptor anonymous_file(const char* label);

// The same, but on the disk that `folder` is on.
Descriptor scratch_file(const Path& folder);

// One on the disk of TMPDIR.
Descriptor temporary_file();

// Throws unless the disk that a temporary file is on has room for that much of `what`.
void check_room(int descriptor, int64_t bytes, std::string_view what);

// A pipe's reading end, which never blocks, and its writing end.
std::pair<Descriptor, Descriptor> make_pipe();
std::pair<Descriptor, Descriptor> make_socket_pair();
void never_block(const Descriptor& descriptor);

// Another descriptor of the same open file.
Descriptor duplicate(int descriptor);

// A path by which this process can open `descriptor` again.
std::string descriptor_path(int descriptor);

// A path by which another process of this user, on this host, can.
std::string shared_path(int descriptor);
int64_t file_size(int descriptor);

// Writes all the bytes at `offset`. `name` is for the error.
void write_at(int descriptor, int64_t offset, std::string_view bytes, std::string_view name);

// Fills `bytes` from `offset` on.
void read_at(int descriptor, int64_t offset, std::span<char> bytes, std::string_view name);

// Makes the names in a folder last through a loss of power, where the file system can.
void sync_folder(const Path& folder);

// Fills a file from read(buffer, size), which returns a size, 0 at the end, or less after a
// failure. Returns false after a failure.
bool copy_to_file(const std::function<int64_t(char*, size_t)>& read, int descriptor,
                  std::string_view name);

// The whole of a small file, such as one under /sys, if it can be read.
std::optional<std::string> read_text(const Path& path);

// A whole file in memory, shared with every other process that maps it.
class Mapping {
 public:
  enum class Access { read, write, copy };  // the last keeps its changes to itself

  Mapping() = default;
  explicit Mapping(int descriptor, Access access = Access::read);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  char* data() const { return data_; }
  std::string_view bytes() const { return {data_, size_}; }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace abreast::engine
