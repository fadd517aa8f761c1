#include "runtime/worker/broadcast.h"

#include <ATen/ops/from_blob.h>

namespace abreast::engine {
namespace {

constexpr int64_t kChunkBytes = 1 << 18;

int64_t leads_size(const Worker& worker, int64_t size) {
  return std::llround(worker.gather(worker.active, {static_cast<double>(size)})[0][0]);
}

void broadcast_chunk(const Worker& worker, char* bytes, int64_t size) {
  const at::Tensor host = at::from_blob(bytes, {size}, at::kByte);
  const at::Tensor chunk = host.to(worker.device);
  worker.connect(worker.active).broadcast(chunk, 0).wait();
  host.copy_(chunk);
}

}  // namespace

std::string broadcast_bytes(const Worker& worker, std::string bytes) {
  bytes.resize(leads_size(worker, std::ssize(bytes)));
  for (int64_t done = 0; done < std::ssize(bytes); done += kChunkBytes)
    broadcast_chunk(worker, &bytes[done], std::min(kChunkBytes, std::ssize(bytes) - done));
  return bytes;
}

void broadcast_file(const Worker& worker, int source, int copy) {
  constexpr const char* kName = "a copy of the weights";
  const bool is_leader = worker.id == worker.leader;
  const int64_t size = leads_size(worker, is_leader ? file_size(source) : 0);
  std::string bytes;
  for (int64_t done = 0; done < size; done += kChunkBytes) {
    bytes.resize(std::min(kChunkBytes, size - done));
    if (is_leader) read_at(source, done, bytes, kName);
    broadcast_chunk(worker, bytes.data(), std::ssize(bytes));
    if (copy >= 0) write_at(copy, done, bytes, kName);
  }
}

}  // namespace abreast::engine
