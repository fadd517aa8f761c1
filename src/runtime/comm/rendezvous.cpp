#include "runtime/comm/rendezvous.h"

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>

#include "runtime/comm/communicator.h"

namespace abreast::engine {
namespace {

// Gloo and NCCL only set, wait for and read entries.
class TableStore final : public c10d::Store {
 public:
  explicit TableStore(Rendezvous rendezvous)
      : Store(kOutOfReach), rendezvous_(std::move(rendezvous)) {}

  c10::intrusive_ptr<Store> clone() override { return rendezvous_.c10d_store(); }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    rendezvous_.publish(key, {value.begin(), value.end()});
  }

  std::vector<uint8_t> get(const std::string& key) override {
    const std::string value = rendezvous_.await(key);
    return {value.begin(), value.end()};
  }

  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::count_if(keys, [&](const auto& key) { return rendezvous_.has(key); }) ==
           std::ssize(keys);
  }

  void wait(const std::vector<std::string>& keys) override {
    check(keys);  // which asks for them all at once
    for (const std::string& key : keys) rendezvous_.await(key);
  }

  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

  int64_t add(const std::string& /*key*/, int64_t /*value*/) override { throw fixed(); }
  bool deleteKey(const std::string& /*key*/) override { throw fixed(); }
  int64_t getNumKeys() override { throw fixed(); }

 private:
  static Error fixed() { return internal_error("the rendezvous cannot change or count entries"); }

  Rendezvous rendezvous_;
};

}  // namespace

std::string Rendezvous::await(const std::string& key) const {
  std::optional<std::string> value = store_->await(prefix_ + '/' + key, abort_);
  if (!value) throw Aborted();
  return std::move(*value);
}

c10::intrusive_ptr<c10d::Store> Rendezvous::c10d_store() const {
  return c10::make_intrusive<TableStore>(*this);
}

std::string use_torchrun_store(const Endpoint& c10d_store, const std::string& key,
                               const std::string& value) {
  const c10::intrusive_ptr<c10d::Store> client = c10::make_intrusive<c10d::TCPStore>(
      c10d_store.host, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(c10d_store.port),
                                             .waitWorkers = false,
                                             .timeout = kOutOfReach});
  if (!value.empty()) client->set(key, value);
  return client->get_to_str(key);
}

}  // namespace abreast::engine
