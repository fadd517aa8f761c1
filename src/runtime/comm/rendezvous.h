#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <string>

#include "base/endpoint.h"
#include "base/key_value_store.h"

namespace c10d {
class Store;
}

namespace abreast::engine {

// What c10d's own time-outs are set to. A Gloo time-out closes the connection for good, and NCCL's
// kills the process, so neither may ever fire. Some of c10d counts milliseconds in an int.
inline constexpr std::chrono::hours kOutOfReach{24 * 24};

// One group's part of the key-value store in which workers find each other. The supervisors carry
// its entries, so it needs no port of its own, and begins empty after every restart.
class Rendezvous {
 public:
  Rendezvous(KeyValueStore& store, std::string prefix, std::stop_token abort = {})
      : store_(&store), prefix_(std::move(prefix)), abort_(std::move(abort)) {}

  Rendezvous within(const std::string& part) const {
    return {*store_, prefix_ + '/' + part, abort_};
  }
  // It ends every wait of the group with Aborted, here and in its communicator.
  const std::stop_token& abort() const { return abort_; }

  void publish(const std::string& key, const std::string& value) const {
    store_->publish(prefix_ + '/' + key, value);
  }
  bool has(const std::string& key) const { return store_->has(prefix_ + '/' + key); }
  std::string await(const std::string& key) const;

  // The same store, as c10d's back ends want it.
  c10::intrusive_ptr<c10d::Store> c10d_store() const;

 private:
  KeyValueStore* store_;
  std::string prefix_;
  std::stop_token abort_;
};

// In the store that torchrun keeps: sets the key if there is a value, and returns what it holds.
std::string use_torchrun_store(const Endpoint& store, const std::string& key,
                               const std::string& value);

}  // namespace abreast::engine
