#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>
#include <string>

namespace abreast::engine {

// One process's view of a table in which a job's workers leave addresses for each other. An entry
// never changes. Any thread may call anything.
class KeyValueStore {
 public:
  // How it reaches the rest of the job. Threads that share one table need neither.
  struct Uplink {
    std::function<void(const std::string& key, const std::string& value)> publish;
    std::function<void(const std::string& key)> ask;  // the answer comes to learn()
  };

  KeyValueStore() = default;
  explicit KeyValueStore(Uplink uplink) : uplink_(std::move(uplink)) {}

  void publish(const std::string& key, const std::string& value);
  void learn(const std::string& key, const std::string& value);
  // Does not wait, so an entry that another process made shows only in a later call.
  bool has(const std::string& key);
  // Returns nothing if it is stopped first.
  std::optional<std::string> await(const std::string& key, const std::stop_token& stop = {});
  void clear();

 private:
  Uplink uplink_;
  std::mutex mutex_;
  std::condition_variable_any learned_;
  std::map<std::string, std::string> entries_;
  std::set<std::string> asked_;
};

}  // namespace abreast::engine
