#include "core/plan/cost_model.h"

#include <algorithm>
#include <numeric>

namespace abreast::engine {

CostModel::CostModel(const Graph& graph, const Profile& profile, const PlanRequest& request)
    : graph_(graph),
      profile_(profile),
      request_(request),
      network_(profile),
      possible_cuts_(possible_cuts(graph)) {
  sum_parameters();
  const std::vector<double> bypass_bytes = trace_values();
  for (const DeviceKind& kind : profile.kinds) tables_.emplace_back(kind, bypass_bytes);
}

void CostModel::sum_parameters() {
  weights_.resize(1);
  statistics_.resize(1);
  std::vector<int64_t> last_use(graph_.parameters.size(), -1);
  int64_t run_end = 0;
  for (int64_t node = 0; node < node_count(); ++node) {
    Weights sum = weights_.back();
    for (const ParameterId id : graph_.nodes[node].parameters) {
      const Parameter& parameter = graph_.parameters[id];
      const auto bytes = static_cast<double>(parameter.bytes());
      const bool learns = request_.training && parameter.role == Parameter::Role::trainable;
      const Weights own{bytes, learns ? bytes : 0};
      sum = {sum.bytes + own.bytes, sum.trainable_bytes + own.trainable_bytes};
      if (last_use[id] >= 0) ties_.push_back({last_use[id], node, own});
      last_use[id] = node;
    }
    weights_.push_back(sum);
    const Traffic& traffic = graph_.nodes[node].traffic;
    traffic_.push_back({traffic_.back().collectives + traffic.collectives,
                        traffic_.back().sample_bytes + traffic.sample_bytes});
    const bool has_statistics =
        request_.training && graph_.uses_batch(node) && traffic.collectives == 0;
    const bool begins_run = node == run_end;
    if (begins_run) run_end = graph_.side_by_side(node, node_count());
    statistics_.push_back(statistics_.back() + (has_statistics && begins_run ? 1 : 0));
  }
}

// Each reader of a value sends a gradient of its own back to the value's maker.
void CostModel::add_returning(ValueId value, int64_t maker, int64_t reader) {
  if (maker < 0) return;
  for (int64_t place = maker + 1; place <= std::min(reader, node_count() - 1); ++place)
    returning_[place] += static_cast<double>(graph_.sample_bytes(value));
}

// Returns, for each node and then the loss, the bytes of the values that pass it by.
std::vector<double> CostModel::trace_values() {
  std::vector<int64_t> maker(graph_.values.size(), -1);
  std::vector<int64_t> last_reader(graph_.values.size(), -1);
  input_readers_.resize(1);
  returning_.resize(node_count() + 1);
  for (int64_t node = 0; node <= node_count(); ++node) {
    const bool is_loss = node == node_count();
    bool reads_input = false;
    for (const ValueId value : is_loss ? graph_.outputs : graph_.nodes[node].inputs) {
      last_reader[value] = node;
      add_returning(value, maker[value], node);
      reads_input |= maker[value] < 0;
    }
    input_readers_.push_back(input_readers_.back() + (reads_input ? 1 : 0));
    if (is_loss) break;
    for (const ValueId value : graph_.nodes[node].outputs) maker[value] = node;
  }

  std::vector<double> bypass(node_count() + 1);
  crossing_.resize(node_count() + 1);
  earliest_source_.resize(node_count() + 1);
  std::iota(earliest_source_.begin(), earliest_source_.end(), 0);
  for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
    const auto bytes = static_cast<double>(graph_.sample_bytes(value));
    if (std::ranges::count(graph_.inputs, value) > 0) input_bytes_ += bytes;
    for (int64_t place = maker[value] + 1; maker[value] >= 0 && place <= last_reader[value];
         ++place) {
      if (place < last_reader[value]) bypass[place] += bytes;
      if (place == node_count()) break;  // the loss is in the last stage
      crossing_[place] += bytes;
      earliest_source_[place] = std::min(earliest_source_[place], maker[value]);
    }
  }
  return bypass;
}

double CostModel::deferred_bytes(Range nodes) const {
  int64_t bytes = 0;
  for (const Node& node : std::span(graph_.nodes).subspan(nodes.begin, nodes.size())) {
    if (node.can_defer)
      bytes += graph_.sample_bytes(node.inputs[0]) + graph_.sample_bytes(node.outputs[0]);
  }
  return static_cast<double>(bytes);
}

Traffic CostModel::traffic(Range nodes) const {
  const Traffic loss = nodes.end == node_count() ? graph_.loss.traffic : Traffic();
  return {
      traffic_[nodes.end].collectives - traffic_[nodes.begin].collectives + loss.collectives,
      traffic_[nodes.end].sample_bytes - traffic_[nodes.begin].sample_bytes + loss.sample_bytes};
}

CostModel::Weights CostModel::weights(Range nodes) const {
  Weights sum{weights_[nodes.end].bytes - weights_[nodes.begin].bytes,
              weights_[nodes.end].trainable_bytes - weights_[nodes.begin].trainable_bytes};
  for (const Tie& tie : ties_) {
    if (!nodes.contains(tie.earlier) || !nodes.contains(tie.node)) continue;
    sum.bytes -= tie.weights.bytes;
    sum.trainable_bytes -= tie.weights.trainable_bytes;
  }
  return sum;
}

double CostModel::tied_bytes(int64_t place) const {
  double bytes = 0;
  for (const Tie& tie : ties_) {
    if (tie.earlier < place && place <= tie.node) bytes += tie.weights.trainable_bytes;
  }
  return bytes;
}

CostTable::Cost CostModel::cost(int device, Range nodes, int64_t samples) const {
  const ProfiledDevice& which = profile_.devices[device];
  if (nodes.end == node_count()) ++nodes.end;
  CostTable::Cost cost = tables_[which.kind].of(nodes, samples);
  cost.forward_seconds /= which.speed;
  cost.backward_seconds /= which.speed;
  if (!request_.training) cost.backward_seconds = cost.kept_bytes = 0;
  return cost;
}

double CostModel::seconds(int device, const Load& load, int64_t samples) const {
  const CostTable::Cost once = cost(device, load.nodes, samples);
  return (load.recompute ? 2 : 1) * once.forward_seconds + once.backward_seconds;
}

Footprint CostModel::footprint(int device, const Load& load, int64_t samples) const {
  const auto [bytes, trainable_bytes] = weights(load.nodes);
  const CostTable::Cost once = cost(device, load.nodes, samples);
  const auto rows = static_cast<double>(samples);
  const auto window = static_cast<double>(load.window);
  const bool is_last = load.nodes.end == node_count();
  const bool reads_inputs =
      input_readers_[load.nodes.end + (is_last ? 1 : 0)] > input_readers_[load.nodes.begin];
  const double data = rows * ((reads_inputs ? input_bytes_ : 0) +
                              (is_last ? static_cast<double>(request_.label_bytes) : 0));
  // Each micro-batch in the window may have its inputs here, and a place for its outputs'
  // gradients. One more of each may be in transit, and two more of the data are prefetched.
  const double inward = rows * crossing_[load.nodes.begin];
  const double outward = rows * crossing_[load.nodes.end];
  const double returning = rows * returning_[load.nodes.end];
  const bool keeps = !load.recompute && !is_last;
  return {.state = bytes + trainable_bytes *
                               (1 + request_.optimizer_slots / static_cast<double>(load.shards)),
          .held = (window + 2) * data +
                  (load.is_alone ? inward : (window + 1) * inward + outward + window * returning) +
                  (keeps ? window * once.kept_bytes : 0),
          .working = once.scratch_bytes + (load.is_alone ? outward : 0) +
                     (keeps ? 0 : once.kept_bytes / static_cast<double>(load.segments))};
}

double CostModel::budget(int device) const {
  return static_cast<double>(tensor_budget(profile_.devices[device].memory_bytes) -
                             kTransportBytes);
}

}  // namespace abreast::engine
