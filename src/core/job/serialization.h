#pragma once

// The serialization helpers of the files that turn messages into bytes.

#include <cereal/archives/binary.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/chrono.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>
#include <sstream>

#include "base/endpoint.h"
#include "core/hardware/device.h"

// A structured binding must name every member, so one that is added to a struct and forgotten here
// is an error at compile time.
#define ABREAST_SERIALIZE(Type, ...)              \
  template <typename Archive>                     \
  void serialize(Archive& archive, Type& whole) { \
    auto& [__VA_ARGS__] = whole;                  \
    archive(__VA_ARGS__);                         \
  }

namespace abreast::engine {

ABREAST_SERIALIZE(Device, gpu, cores)
ABREAST_SERIALIZE(Endpoint, host, port)

template <typename Archive, typename T>
  requires std::is_empty_v<T>
void serialize(Archive& /*archive*/, T& /*whole*/) {}

template <typename T>
std::string encoded(const T& value) {
  std::ostringstream stream;
  cereal::BinaryOutputArchive{stream}(value);
  return std::move(stream).str();
}

template <typename T>
T decoded(std::string_view bytes) {
  std::istringstream stream{std::string(bytes)};
  T value;
  cereal::BinaryInputArchive{stream}(value);
  return value;
}

}  // namespace abreast::engine
