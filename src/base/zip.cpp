#include "base/zip.h"

#include <unistd.h>
#include <zip.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr time_t kMemberTime = 946'771'200;  // any fixed day that ZIP can express

// libzip writes only to a path, by way of a temporary file of its own, or to a "source" such as
// this one, which begins empty.
struct Sink {
  int descriptor = -1;
  zip_error_t error{};

  static zip_int64_t handle(void* state, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    auto& [descriptor, error] = *static_cast<Sink*>(state);
    const auto checked = [&](zip_int64_t result) {
      if (result < 0) zip_error_set(&error, ZIP_ER_WRITE, errno);
      return result;
    };
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_WRITABLE;
      case ZIP_SOURCE_STAT:
        zip_stat_init(static_cast<zip_stat_t*>(data));
        static_cast<zip_stat_t*>(data)->valid = ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&error, data, size);
      case ZIP_SOURCE_WRITE:
        return checked(write(descriptor, data, size));
      case ZIP_SOURCE_TELL_WRITE:
        return checked(lseek(descriptor, 0, SEEK_CUR));
      case ZIP_SOURCE_SEEK_WRITE: {
        const auto* seek = static_cast<zip_source_args_seek_t*>(data);
        return checked(lseek(descriptor, seek->offset, seek->whence)) < 0 ? -1 : 0;
      }
      default:
        return 0;
    }
  }
};

}  // namespace

ZipReader::ZipReader(int descriptor, std::string name)
    : name_(std::move(name)),
      archive_(zip_open(descriptor_path(descriptor).c_str(), ZIP_RDONLY, nullptr), zip_discard) {
  if (archive_ == nullptr) {
    throw bad_input("{} is truncated or damaged: its ZIP directory cannot be read", name_);
  }
}

std::vector<std::string> ZipReader::members() const {
  std::vector<std::string> names;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    if (const char* member = zip_get_name(archive_.get(), i, 0)) names.emplace_back(member);
  }
  return names;
}

bool ZipReader::contains(const std::string& member) const {
  return zip_name_locate(archive_.get(), member.c_str(), 0) >= 0;
}

Descriptor ZipReader::extract(const std::string& member, int64_t most_bytes) const {
  zip_stat_t declared{};
  zip_stat(archive_.get(), member.c_str(), 0, &declared);
  const auto bytes = static_cast<int64_t>(std::min<uint64_t>(declared.size, INT64_MAX));
  if (bytes > most_bytes) {
    throw bad_input("{} in {} would unpack to {}, and the limit is {}", member, name_,
                    format_bytes(bytes), format_bytes(most_bytes));
  }
  Descriptor into = temporary_file();
  check_room(into.get(), bytes, fmt::format("{} in {}", member, name_));
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen(archive_.get(), member.c_str(), 0), zip_fclose);
  if (file == nullptr) {
    throw bad_input("cannot read {} in {}: {}", member, name_, zip_strerror(archive_.get()));
  }
  int64_t left = bytes;
  const auto read = [&](char* to, size_t size) {
    const int64_t count = zip_fread(file.get(), to, size);
    left -= count;
    if (left < 0) throw bad_input("{} is damaged: {} is longer than it declares", name_, member);
    return count;
  };
  if (!copy_to_file(read, into.get(), "a temporary copy of " + member)) {
    throw bad_input("{} is damaged: reading {} failed: {}", name_, member,
                    zip_file_strerror(file.get()));
  }
  return into;
}

void write_zip(int descriptor, std::span<const ZipMember> members, std::string_view name,
               const std::function<void()>& tick) {
  Sink sink{.descriptor = descriptor};
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive(
      zip_open_from_source(zip_source_function_create(Sink::handle, &sink, nullptr), ZIP_TRUNCATE,
                           nullptr),
      zip_discard);
  if (archive == nullptr) throw internal_error("cannot begin {}", name);
  const auto check = [&](bool succeeded) {
    if (!succeeded) throw bad_input("cannot write {}: {}", name, zip_strerror(archive.get()));
  };
  for (const ZipMember& member : members) {
    const std::string path = descriptor_path(member.descriptor);
    const zip_int64_t index = zip_file_add(
        archive.get(), member.name.c_str(),
        zip_source_file(archive.get(), path.c_str(), member.bytes.begin, member.bytes.size()), 0);
    check(index >= 0 && zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0 &&
          zip_file_set_mtime(archive.get(), index, kMemberTime, 0) == 0);
  }
  const auto report = [](zip_t*, double, void* state) {
    (*static_cast<std::function<void()>*>(state))();
  };
  std::function<void()> state = tick;
  if (tick)
    zip_register_progress_callback_with_state(archive.get(), 0.001, report, nullptr, &state);
  check(zip_close(archive.get()) == 0);
  [[maybe_unused]] const zip_t* freed = archive.release();
}

}  // namespace abreast::engine
