#pragma once

#include <deque>
#include <map>

#include "runtime/sharding/pooled_storage.h"

namespace abreast::engine::sharding {

// Some elements of a pooled storage, in some type.
struct GatherRequest {
  PooledStorage::Ptr source;
  Range elements;
  at::ScalarType type = at::kFloat;
  bool is_in_backward = false;

  int64_t bytes() const { return elements.size() * static_cast<int64_t>(c10::elementSize(type)); }
};

// Gathers parameters before they are asked for. It remembers which request followed each pair of
// requests, and so needs to know nothing of the model or of its steps. All ranks see the same
// requests, and so start the same transfers.
class GatherQueue {
 public:
  GatherQueue(Communicator* group, int64_t window_bytes)
      : group_(group), window_bytes_(window_bytes) {}

  bool has_begun(const GatherRequest& request) const;
  // Returns the elements, and starts on those that came next the last time.
  at::Tensor take(const GatherRequest& request);
  // Gathers them with no thought of what comes next.
  at::Tensor fetch(const GatherRequest& request) const;
  // Drops what it has gathered ahead, since that may be stale.
  void clear();

 private:
  using Key = std::tuple<int64_t, int64_t, int64_t, at::ScalarType, bool>;
  using Context = std::pair<Key, Key>;
  struct Gather {
    Key key;
    at::Tensor values;
    std::shared_ptr<Work> work;  // of its whole bucket
  };

  static Key key_of(const GatherRequest& request);
  // One exchange brings them all.
  std::vector<Gather> start(const std::vector<GatherRequest>& bucket) const;
  void look_ahead();
  at::Tensor pop();

  Communicator* group_;
  int64_t window_bytes_;
  std::map<Context, GatherRequest> successors_;
  Context last_;
  std::deque<Gather> ahead_;
  int64_t ahead_bytes_ = 0;
};

}  // namespace abreast::engine::sharding
