#include "runtime/sharding/host_copy.h"

#include <ATen/ops/from_blob.h>
#include <fcntl.h>

#include "base/file.h"
#include "base/text.h"
#include "runtime/sharding/pool.h"

namespace abreast::engine::sharding {
namespace {

constexpr const char* kCopy = "a copy of a sharded tensor";

// The first of each host makes the file, and the others open it.
Descriptor open_shared_file(const Pool::Options& options, int64_t bytes) {
  Descriptor file;
  std::string path;
  if (options.everyone->rank() == options.first_neighbour) {
    file = temporary_file();
    path = posix_fallocate(file.get(), 0, bytes) == 0 ? shared_path(file.get()) : "full";
  }
  const std::vector<std::string> paths = gather_texts(*options.everyone, options.device, path);
  if (std::ranges::count(paths, "full") > 0) {
    throw bad_input("{} needs {} in TMPDIR, which is full", kCopy, format_bytes(bytes))
        .with_hint("set TMPDIR to a folder on a larger disk");
  }
  return file.is_open() ? std::move(file) : open_input(paths[options.first_neighbour]);
}

}  // namespace

at::Tensor map_host_copy(PooledStorage& storage) {
  Pool& pool = storage.pool();
  const Pool::Options& options = pool.options();
  const int64_t size = storage.layout()->size;
  if (options.everyone == nullptr) return pool.gather_now(storage, {0, size}, kCopy).cpu();
  pool.before_collective(kCopy, size);
  const Descriptor file = open_shared_file(options, static_cast<int64_t>(storage.nbytes()));
  const auto item = static_cast<int64_t>(c10::elementSize(storage.type()));
  const int64_t step = divide_up(options.window_bytes, item);
  for (int64_t first = 0; first < size; first += step) {
    const at::Tensor piece = pool.gather_now(storage, {first, std::min(size, first + step)}, kCopy);
    if (options.everyone->rank() != options.first_neighbour) continue;
    const at::Tensor host = piece.cpu();
    write_at(file.get(), first * item,
             {static_cast<const char*>(host.const_data_ptr()), host.nbytes()}, kCopy);
  }
  gather_numbers(*options.everyone, options.device, {0});  // the file is complete
  const auto mapping = std::make_shared<Mapping>(file.get(), Mapping::Access::copy);
  return at::from_blob(mapping->data(), {size}, [mapping](void*) {}, storage.type());
}

}  // namespace abreast::engine::sharding
