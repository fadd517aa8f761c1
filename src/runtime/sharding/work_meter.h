#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "core/report/division.h"
#include "runtime/sharding/partition.h"

// Finds out what part of the products in users' code is divided, and what runs whole. Watching
// every operator is slow, so only a few steps are metered. The innermost meter takes all.
namespace abreast::engine::sharding {

// Adds to `division` for as long as it lives, from whichever thread.
class WorkMeter {
 public:
  explicit WorkMeter(Division& division);
  WorkMeter(const WorkMeter&) = delete;
  WorkMeter& operator=(const WorkMeter&) = delete;
  ~WorkMeter();

 private:
  uint64_t callback_;
  Division& division_;
};

// `locate` gives the line of the user's code that is running, if it can tell.
void set_source_locator(std::function<std::string()> locate);

// While it lives, this thread's products are one rank's part of a batch that is `factor` times as
// large. So are those of the autograd nodes that it makes.
class DividedWork {
 public:
  explicit DividedWork(double factor);
  // A rank with no rows is taken to run on one.
  explicit DividedWork(const Partition& partition)
      : DividedWork(static_cast<double>(partition.size()) /
                    static_cast<double>(std::max<int64_t>(1, partition.own().size()))) {}
  DividedWork(const DividedWork&) = delete;
  DividedWork& operator=(const DividedWork&) = delete;
  ~DividedWork();

 private:
  std::optional<double> outer_;
  uint64_t first_node_;
};

// A product by a kernel of our own. The operators that it calls while this lives are not counted.
class OwnProduct {
 public:
  OwnProduct(std::string_view operation, double flops);
  OwnProduct(const OwnProduct&) = delete;
  OwnProduct& operator=(const OwnProduct&) = delete;
  ~OwnProduct();
};

void count_gather(std::string_view operation, int64_t bytes);

}  // namespace abreast::engine::sharding
