#include "base/digest.h"

#include <xxhash.h>

#include <memory>

#include "base/error.h"
#include "base/file.h"

namespace abreast::engine {
namespace {

std::string hexadecimal(XXH128_hash_t hash) {
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace

std::string digest(std::string_view bytes) {
  return hexadecimal(XXH3_128bits(bytes.data(), bytes.size()));
}

std::string digest_file(int descriptor, std::string_view name, int64_t offset,
                        const std::function<void(Range)>& after_block) {
  const std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> state(XXH3_createState(),
                                                                              XXH3_freeState);
  XXH3_128bits_reset(state.get());
  std::string block;
  for (const int64_t end = file_size(descriptor); offset < end; offset += std::ssize(block)) {
    block.resize(std::min<int64_t>(end - offset, 4 << 20));
    read_at(descriptor, offset, block, name);
    XXH3_128bits_update(state.get(), block.data(), block.size());
    if (after_block) after_block({offset, offset + std::ssize(block)});
  }
  return hexadecimal(XXH3_128bits_digest(state.get()));
}

}  // namespace abreast::engine
