#pragma once

#include <cstdint>
#include <string_view>

namespace abreast::engine {

// Of a node's products and convolutions. Weights, their gradients and losses are always float32.
enum class Precision : uint8_t { fp32, bf16, fp16 };

constexpr std::string_view precision_name(Precision precision) {
  if (precision == Precision::fp32) return "fp32";
  return precision == Precision::bf16 ? "bf16" : "fp16";
}

}  // namespace abreast::engine
