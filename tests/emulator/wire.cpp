#include "wire.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cereal/archives/binary.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/vector.hpp>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "emulator.h"
#include "machine.h"

namespace emulator {
namespace {

// The calls of one group, each with its bytes.
using Batch = std::vector<std::pair<std::string, std::string>>;

std::atomic<bool> is_aborted = false;

class Channel {
 public:
  Channel(const Endpoint& own, const Endpoint& peer, std::string name)
      : own_(own), peer_(peer), name_(std::move(name)) {}

  void announce(const std::vector<Transfer*>& transfers) {
    Batch batch;
    for (Transfer* transfer : transfers)
      batch.emplace_back(transfer->call, std::move(transfer->sent));
    std::ostringstream bytes;
    cereal::BinaryOutputArchive{bytes}(batch);
    publish(file(own_, peer_, sent_++), std::move(bytes).str());
  }

  // The peer gets to its next group only once all of this one has been matched.
  bool match(std::vector<Transfer*> waiting) {
    while (!waiting.empty()) {
      if (unmatched_.empty()) read_next();
      if (std::erase_if(waiting, [&](Transfer* transfer) { return take(*transfer); }) > 0) continue;
      report_violation(fmt::format("different orders: card {} is in {}, while card {} is in {}",
                                   own_.card, waiting.front()->call, peer_.card,
                                   unmatched_.front().first));
      return false;
    }
    return true;
  }

 private:
  std::string file(const Endpoint& from, const Endpoint& to, int64_t number) const {
    return fmt::format("{}-{}.{}-{}.{}-{}", name_, from.process, from.card, to.process, to.card,
                       number);
  }

  void read_next() {
    const std::string name = file(peer_, own_, received_++);
    std::istringstream bytes(await(name));
    cereal::BinaryInputArchive{bytes}(unmatched_);
    remove(folder() / "wire" / name);
  }

  bool take(Transfer& transfer) {
    const auto theirs = std::ranges::find(unmatched_, transfer.matches, &Batch::value_type::first);
    if (theirs == unmatched_.end()) return false;
    transfer.received = std::move(theirs->second);
    unmatched_.erase(theirs);
    return true;
  }

  Endpoint own_;
  Endpoint peer_;
  std::string name_;
  int64_t sent_ = 0;
  int64_t received_ = 0;
  Batch unmatched_;  // of the peer's current group
};

struct Channels {
  std::mutex mutex;
  std::map<std::pair<Endpoint, Endpoint>, Channel> all;
};

Channels& channels() {
  static auto* const instance = new Channels;
  return *instance;
}

Channel& channel(const Endpoint& own, const Endpoint& peer) {
  const std::scoped_lock lock(channels().mutex);
  return channels().all.at({own, peer});
}

}  // namespace

void abort_waits() {
  is_aborted = true;
}

void resume() {
  const std::scoped_lock lock(channels().mutex);
  if (is_aborted.exchange(false)) channels().all.clear();
}

void open_channel(const Endpoint& own, const Endpoint& peer, const std::string& name) {
  const std::scoped_lock lock(channels().mutex);
  channels().all.try_emplace({own, peer}, own, peer, name);
}

void publish(const std::string& name, const std::string& bytes) {
  const std::filesystem::path path = folder() / "wire" / name;
  const std::filesystem::path part = folder() / "wire" / (name + ".part");
  std::ofstream(part, std::ios::binary) << bytes;
  rename(part, path);
}

std::string await(const std::string& name) {
  const std::filesystem::path path = folder() / "wire" / name;
  for (useconds_t nap = 50; !exists(path); nap = std::min(nap + nap / 8, useconds_t{2000})) {
    if (is_aborted) throw Aborted();
    usleep(nap);
  }
  std::string bytes(file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

bool carry_out(const Endpoint& own, const std::vector<Transfer*>& transfers) {
  std::map<Endpoint, std::vector<Transfer*>> by_peer;
  for (Transfer* transfer : transfers) by_peer[transfer->peer].push_back(transfer);
  for (const auto& [peer, with_peer] : by_peer) channel(own, peer).announce(with_peer);
  return std::ranges::all_of(
      by_peer, [&](const auto& entry) { return channel(own, entry.first).match(entry.second); });
}

}  // namespace emulator
