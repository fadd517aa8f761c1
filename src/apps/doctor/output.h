#pragma once

#include "apps/doctor/files.h"

namespace abreast::engine::doctor {

// One size of message over one transport.
struct LinkTime {
  std::string transport;
  std::vector<std::string> devices;  // a pair that swapped it, or all that summed it
  bool is_all_reduce = false;
  int64_t bytes = 0;
  double seconds = 0;

  double algorithm_bandwidth() const { return static_cast<double>(bytes) / seconds; }
  // What each link carried, as nccl-tests reckons it.
  double bus_bandwidth() const {
    const auto count = static_cast<double>(devices.size());
    return algorithm_bandwidth() * (is_all_reduce ? 2 * (count - 1) / count : 1);
  }
};

struct Diagnosis {
  Findings findings;
  std::vector<LinkTime> links;
  Originals originals;
};

std::string diagnosis_text(const Diagnosis& diagnosis);
std::string diagnosis_json(const Diagnosis& diagnosis);
// A unified diff of what is certain.
std::string diagnosis_patch(const Diagnosis& diagnosis);

}  // namespace abreast::engine::doctor
