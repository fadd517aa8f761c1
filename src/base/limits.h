#pragma once

#include <cstdint>

// What no real model or data set comes near. Past these, a file is refused before anything is
// allocated for it. docs/data.md lists them.
namespace abreast::engine::limits {

inline constexpr int64_t kJsonBytes = 64 << 20;
inline constexpr int64_t kJsonDepth = 100;
inline constexpr int64_t kJsonKeys = 50'000;  // in one object
inline constexpr int64_t kLayerCalls = 10'000;
inline constexpr int64_t kNodes = 20'000;
inline constexpr int64_t kElements = int64_t{1} << 48;  // of one array
inline constexpr int64_t kFiles = 10'000;               // of one data set
inline constexpr int64_t kClasses = 1'000'000;

// How large a member of an archive may be. Weights hardly shrink, whereas sparse data may shrink as
// far as deflate can take it, which is 1,032 times.
constexpr int64_t unpacked_weights(int64_t archive_bytes) {
  return (int64_t{1} << 30) + 100 * archive_bytes;
}
constexpr int64_t unpacked_data(int64_t archive_bytes) {
  return (int64_t{1} << 30) + 1'100 * archive_bytes;
}
// Gzipped text, which declares no length.
constexpr int64_t unpacked_text(int64_t archive_bytes) {
  return (int64_t{1} << 30) + 100 * archive_bytes;
}

}  // namespace abreast::engine::limits
