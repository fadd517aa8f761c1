#pragma once

#include <list>
#include <set>
#include <span>

#include "runtime/comm/replay.h"
#include "runtime/executor/sharing.h"
#include "runtime/executor/stage_transport.h"
#include "runtime/memory/offload.h"

namespace abreast::engine {

// A step whose micro-batches need each other, as in batch normalisation. All of
// them pass one segment of the graph before any enters the next. A segment is one node that uses
// the batch, or a run of other nodes. With three micro-batches:
//
//   conv        F0 F1 F2                                                        B0 B1 B2
//   batch norm           f0 f1 f2 F0 F1 F2                   b0 b1 b2 B0 B1 B2
//   dense                                  F0 F1 F2 B0 B1 B2
//
// The sweeps in lower case only find the batch's sums. Values between segments wait in a file, and
// each backward pass recomputes its segment, so a device holds one micro-batch at a time. A node
// with k collectives inside takes k + 1 sweeps each way. Stages take turns and do not overlap.
class LayerwiseStep {
 public:
  using Inputs = std::function<Tensors(const SliceRequest&)>;

  LayerwiseStep(const Plan& plan, std::span<const StageContext> stages, StageTransport& transport)
      : plan_(plan), stages_(stages), transport_(transport) {}

  // `schedule` is this worker's usual one, from which it takes the shares and the transfers.
  std::vector<SliceRequest> slices(std::span<const Action> schedule) const;

  // Goes through every stage, and returns this worker's actions that have the graph's outputs.
  std::vector<Action> forward(const Step& step, std::span<const Action> schedule,
                              const Inputs& inputs);
  Tensors outputs(const Action& action) const;
  void add_gradients(const Action& action, const ValueMap& gradients);
  // `after_node` is called for each of this worker's nodes, last first.
  void backward(const std::function<void(NodeId)>& after_node);

 private:
  using Key = std::tuple<int, int64_t, ValueId>;  // by stage and micro-batch
  using Offloaded = std::multimap<Key, OffloadFile::Handle>;
  using Snapshot = std::vector<std::pair<at::Tensor, OffloadFile::Handle>>;

  struct Segment {
    int stage;
    Range nodes;
    ReplayCommunicator group;
    std::set<ValueId> inputs;
    std::set<ValueId> outputs;
    Tensors statistics;
    Tensors carried;  // those of them that have a row for each sample
    Tensors gradients;
    std::vector<std::shared_ptr<sharding::Mesh>> meshes;  // that refer to the group
    Snapshot first_statistics;  // as they were before this step moved them

    Segment(int stage, Range nodes, const StageContext& context, int micro_batches);
    Segment(const Segment&) = delete;
    Segment& operator=(const Segment&) = delete;
    ~Segment();
  };

  void run_forward(Segment& segment);
  void run_backward(Segment& segment);
  void pass(int stage, Action::Kind kind);
  StageContext context_of(Segment& segment, bool saves) const;
  Step step_of(Segment& segment, const Action& action) const;
  // Returns whether the run's collectives all had their true results.
  static bool run_once(Segment& segment, const std::function<void()>& run);

  void store(Offloaded& kept, const Action& action, const ValueMap& tensors);
  // Loads those of the values that have been stored. Several under one key are added up.
  ValueMap load(const Offloaded& kept, const Action& action, const std::set<ValueId>& wanted) const;
  Snapshot snapshot(const Tensors& tensors);
  void restore(const Snapshot& snapshot) const;

  const Plan& plan_;
  std::span<const StageContext> stages_;
  StageTransport& transport_;
  OffloadFile file_;

  Step step_;
  std::span<const Action> schedule_;
  std::list<Segment> segments_;
  Offloaded values_;
  Offloaded gradients_;
};

}  // namespace abreast::engine
