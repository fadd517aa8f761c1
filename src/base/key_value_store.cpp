#include "base/key_value_store.h"

namespace abreast::engine {

void KeyValueStore::publish(const std::string& key, const std::string& value) {
  learn(key, value);
  if (uplink_.publish) uplink_.publish(key, value);
}

void KeyValueStore::learn(const std::string& key, const std::string& value) {
  const std::scoped_lock lock(mutex_);
  entries_[key] = value;
  learned_.notify_all();
}

bool KeyValueStore::has(const std::string& key) {
  std::unique_lock lock(mutex_);
  if (entries_.contains(key)) return true;
  const bool is_new = asked_.insert(key).second;
  lock.unlock();
  if (is_new && uplink_.ask) uplink_.ask(key);
  return false;
}

std::optional<std::string> KeyValueStore::await(const std::string& key,
                                                const std::stop_token& stop) {
  has(key);
  std::unique_lock lock(mutex_);
  if (!learned_.wait(lock, stop, [&] { return entries_.contains(key); })) return std::nullopt;
  return entries_[key];
}

void KeyValueStore::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
  asked_.clear();
}

}  // namespace abreast::engine
