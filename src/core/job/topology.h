#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/hardware/device.h"
#include "core/report/report.h"

namespace abreast::engine {

// Where one worker runs.
struct RankInfo {
  int task = 0;
  int host = 0;
  Device device;
  int64_t memory_limit = 0;
  std::string key;  // the same for this place in every attempt
};

struct HostAddress {
  std::string name;  // unique in the job
  std::string address;
};

// The hosts and the workers of one attempt at a job.
struct Topology {
  std::vector<HostAddress> hosts;
  std::vector<RankInfo> ranks;  // host by host; a worker's id is its index
  std::vector<Event> events;

  bool spans_hosts() const { return ranks.front().host != ranks.back().host; }
  bool has_gpus() const;
  // The devices' names, each with its host in front if there are several hosts.
  std::vector<std::string> names() const;
};

}  // namespace abreast::engine
