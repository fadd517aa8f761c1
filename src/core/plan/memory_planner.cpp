#include "core/plan/memory_planner.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/text.h"

namespace abreast::engine {
namespace {

// Where it has the choice, a plan fills this much of a device. The rest is for longer batches, and
// for the tensors that a script keeps.
constexpr double kFill = 0.94;
constexpr int64_t kLeastShardedElements = 64;

bool learns(const Parameter& parameter, const MemoryRequest& request) {
  return request.training && parameter.role == Parameter::Role::trainable;
}

// How many parameters or blocks get each treatment, counted from the first in their order.
struct Effort {
  int64_t sharded = 0;
  int64_t recomputed = 0;
  int64_t state_on_host = 0;
  int64_t on_host = 0;
};

// Bytes, summed over one copy of the model.
struct Totals {
  double whole = 0;
  double sharded = 0;  // that stay on the devices
  double on_host = 0;
  double host_traffic = 0;
  // The largest temporaries: of a whole parameter's update, of a sharded one's, of one that is
  // gathered, and of a gradient that is made in pieces.
  double whole_update = 0;
  double sharded_update = 0;
  double gathered = 0;
  double in_pieces = 0;
};

class MemoryPlanner {
 public:
  MemoryPlanner(const Graph& graph, const MemoryRequest& request)
      : graph_(graph), request_(request) {
    for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
      const Parameter& parameter = graph.parameters[id];
      if (!parameter.is_buffer && element_count(parameter.shape) >= kLeastShardedElements)
        order_.push_back(id);
    }
    // Sharding a trainable parameter saves its gradient and state too, for half the added traffic.
    std::ranges::stable_sort(order_, std::greater(), [&](ParameterId id) {
      return std::pair(learns(graph.parameters[id], request), graph.parameters[id].bytes());
    });
    for (int block = 0; block < std::ssize(request.devices[0].activations.block_bytes); ++block) {
      if (std::ranges::any_of(request.devices, [&](const MemoryRequest::Device& device) {
            return device.activations.block_bytes[block] > 0;
          })) {
        blocks_.push_back(block);
      }
    }
  }

  std::optional<MemoryPlan> run() const {
    const int64_t all = std::ssize(order_);
    const int64_t blocks = std::ssize(blocks_);
    const std::vector<Group> together = groups(/*by_host=*/false);
    if (!request_.shards_all && !request_.recomputes_all) {
      if (std::optional<MemoryPlan> whole = realize({}, together, 1)) return whole;
      // Gathers then stay off the network, which is slower than any bus.
      const std::vector<Group> hosts = groups(/*by_host=*/true);
      if (std::optional<MemoryPlan> within_hosts = least({all}, hosts)) return within_hosts;
    }
    for (const Effort most :
         {Effort{all, request_.recomputes_all ? blocks : 0}, Effort{all, blocks},
          Effort{all, blocks, request_.has_user_optimizer ? all : 0},
          Effort{all, blocks, request_.has_user_optimizer ? all : 0, all}}) {
      if (std::optional<MemoryPlan> plan = least(most, together)) return plan;
    }
    return std::nullopt;
  }

 private:
  // Hosts can be replicas of each other only if they have equally many devices.
  std::vector<Group> groups(bool by_host) const {
    std::vector<Group> groups(1);
    for (int id = 0; id < std::ssize(request_.devices); ++id) {
      if (by_host && id > 0 && request_.devices[id].host != request_.devices[id - 1].host)
        groups.emplace_back();
      groups.back().push_back(id);
    }
    const auto is_unlike = [&](const Group& group) { return group.size() != groups[0].size(); };
    return std::ranges::any_of(groups, is_unlike) ? this->groups(/*by_host=*/false) : groups;
  }

  // Gives up as much as it can of each treatment, the costliest first.
  std::optional<MemoryPlan> least(Effort effort, const std::vector<Group>& groups) const {
    if (groups.front().size() == 1) effort.sharded = 0;
    if (!realize(effort, groups, kFill)) return realize(effort, groups, 1);
    const auto lower = [&](int64_t Effort::* count) {
      effort.*count = 1 + last_that(0, effort.*count - 1, [&, trial = effort](int64_t fewer) {
                        Effort less = trial;
                        less.*count = fewer;
                        return !realize(less, groups, kFill);
                      });
    };
    lower(&Effort::on_host);
    lower(&Effort::state_on_host);
    if (!request_.recomputes_all) lower(&Effort::recomputed);
    if (!request_.shards_all) lower(&Effort::sharded);
    return realize(effort, groups, kFill);
  }

  std::vector<Residence> residences(const Effort& effort) const {
    std::vector<Residence> all(graph_.parameters.size());
    for (int64_t i = 0; i < std::ssize(order_); ++i) {
      const bool has_state = learns(graph_.parameters[order_[i]], request_);
      if (i < effort.sharded) all[order_[i]] = Residence::sharded;
      if (i < effort.state_on_host && has_state && request_.state_copies > 0)
        all[order_[i]] = Residence::state_on_host;
      if (i < effort.on_host) all[order_[i]] = Residence::on_host;
    }
    return all;
  }

  Totals totals(const std::vector<Residence>& residences) const {
    Totals sums;
    const auto piece = static_cast<double>(request_.piece_bytes());
    for (size_t id = 0; id < residences.size(); ++id) {
      const auto weight = static_cast<double>(graph_.parameters[id].bytes());
      const double gradient = learns(graph_.parameters[id], request_) ? weight : 0;
      const double state = gradient * request_.state_copies;
      const double all = weight + gradient + state;
      const double scratch = gradient * request_.scratch_copies;
      if (residences[id] == Residence::whole) {
        sums.whole += all;
        sums.whole_update = std::max(sums.whole_update, scratch);
        continue;
      }
      double on_host = residences[id] == Residence::on_host ? all : 0;
      if (residences[id] == Residence::state_on_host) on_host = state;
      sums.sharded += all - on_host;
      sums.on_host += on_host;
      // An update reads and writes all that is on the host. Each pass reads a weight that is there.
      sums.host_traffic += 2 * on_host + (on_host == all ? 2 * weight + gradient : 0);
      sums.sharded_update = std::max(sums.sharded_update, scratch + on_host);
      sums.gathered = std::max(sums.gathered, std::min(weight, piece));
      if (weight > piece) sums.in_pieces = std::max(sums.in_pieces, gradient);
    }
    // Autograd may cast such a gradient. It adds the two of a tied table to make a third.
    sums.sharded_update =
        std::max(sums.sharded_update, (request_.has_tied_pieces ? 3 : 2) * sums.in_pieces);
    return sums;
  }

  double activation_bytes(int device, const Effort& effort) const {
    const auto& [peak, blocks] = request_.devices[device].activations;
    int64_t bytes = std::accumulate(blocks.begin(), blocks.end(), peak);
    for (int64_t i = 0; i < effort.recomputed; ++i) bytes -= blocks[blocks_[i]];
    return static_cast<double>(bytes);
  }

  // A device's memory at each of its three peaks, as a line in its fraction of the shards.
  struct Line {
    double fixed = 0;
    double slope = 0;
  };
  std::array<Line, 3> peaks(int device, const Effort& effort, const Totals& sums) const {
    const double held = sums.sharded + (request_.devices[device].host_bytes ? 0 : sums.on_host);
    const double in_transit =
        sums.gathered > 0 ? 2 * static_cast<double>(request_.window_bytes()) + sums.gathered : 0;
    return {{{sums.whole + activation_bytes(device, effort) + in_transit, held + sums.in_pieces},
             {sums.whole + sums.whole_update, held},
             {sums.whole, held + sums.sharded_update}}};
  }

  // The largest fraction of the shards that a device has room for. It is negative if even none is
  // too much.
  double room(int device, const Effort& effort, const Totals& sums, double fill) const {
    const MemoryRequest::Device& own = request_.devices[device];
    double fraction = INFINITY;
    for (const auto [fixed, slope] : peaks(device, effort, sums)) {
      const double left = static_cast<double>(own.bytes) * fill - fixed;
      fraction = std::min(fraction, left / std::max(slope, 1.0));
    }
    if (own.host_bytes && sums.on_host > 0)
      fraction = std::min(fraction, static_cast<double>(*own.host_bytes) / sums.on_host);
    return fraction;
  }

  std::optional<MemoryPlan> realize(const Effort& effort, const std::vector<Group>& groups,
                                    double fill) const {
    Pooling pooling{residences(effort), groups, std::vector<double>(groups[0].size(), INFINITY)};
    const Totals sums = totals(pooling.residences);
    for (const Group& group : groups) {
      for (size_t place = 0; place < group.size(); ++place) {
        double& fraction = pooling.fractions[place];
        fraction = std::min(fraction, room(group[place], effort, sums, fill));
      }
    }
    const double total = std::accumulate(pooling.fractions.begin(), pooling.fractions.end(), 0.0);
    if (std::ranges::min(pooling.fractions) < 0 || total < 1) return std::nullopt;
    for (double& fraction : pooling.fractions) fraction /= total;

    MemoryPlan plan{.host_traffic_bytes =
                        std::llround(sums.host_traffic * std::ranges::max(pooling.fractions))};
    for (int device = 0; device < std::ssize(request_.devices); ++device) {
      double most = 0;
      for (const auto [fixed, slope] : peaks(device, effort, sums))
        most = std::max(most, fixed + slope * pooling.fractions[device % groups[0].size()]);
      plan.peak_bytes.push_back(std::llround(most));
      plan.activation_bytes.push_back(std::llround(activation_bytes(device, effort)));
    }
    if (sums.gathered > 0) plan.pooling = std::move(pooling);
    plan.pooling.recomputed_blocks.assign(blocks_.begin(), blocks_.begin() + effort.recomputed);
    if (plan.pooling == Pooling()) return plan;
    plan.pooling.state_copies = request_.has_user_optimizer ? request_.state_copies : 0;
    plan.pooling.piece_bytes = request_.piece_bytes();
    plan.pooling.window_bytes = request_.window_bytes();
    return plan;
  }

  const Graph& graph_;
  const MemoryRequest& request_;
  std::vector<ParameterId> order_;
  std::vector<int> blocks_;  // that are worth recomputing
};

}  // namespace

int64_t MemoryRequest::piece_bytes() const {
  return std::max<int64_t>(1 << 12, std::ranges::min(devices, {}, &Device::bytes).bytes / 32);
}

int64_t MemoryRequest::window_bytes() const {
  return std::min<int64_t>(piece_bytes() / 2, 256 << 20);
}

std::optional<MemoryPlan> plan_memory(const Graph& graph, const MemoryRequest& request) {
  return MemoryPlanner(graph, request).run();
}

Error memory_shortfall(const Graph& graph, const MemoryRequest& request) {
  int64_t weights = 0;
  int64_t gradients = 0;
  for (const Parameter& parameter : graph.parameters) {
    weights += parameter.bytes();
    gradients += learns(parameter, request) ? parameter.bytes() : 0;
  }
  const int64_t state = gradients * request.state_copies;
  int64_t activations = 0;
  int64_t room = 0;
  int64_t host_room = 0;
  for (const MemoryRequest::Device& device : request.devices) {
    activations += device.activations.peak_bytes;
    room += device.bytes;
    host_room += device.host_bytes.value_or(0);
  }
  const auto count = std::ssize(request.devices);
  std::string message = fmt::format(
      "the model needs {} to {}, and {} room for {}{}\n  parameters {}",
      format_bytes(weights + gradients + state + activations), request.training ? "train" : "run",
      count == 1 ? "the device has" : fmt::format("the {} devices together have", count),
      format_bytes(room),
      host_room > 0 ? fmt::format(", with {} of host memory", format_bytes(host_room)) : "",
      format_bytes(weights));
  if (gradients > 0) message += ", gradients " + format_bytes(gradients);
  if (state > 0) message += ", optimizer state " + format_bytes(state);
  if (activations > 0) message += ", activations " + format_bytes(activations);
  if (weights + gradients + state + activations < room + host_room)
    message += "\n  each device also needs room for the weights that it gathers and updates";
  return Error(Failure::memory, "{}", message)
      .with_hint(activations > weights + gradients + state
                     ? "use a smaller batch, add a device, or raise --memory-limit"
                     : "add a device, freeze some weights, or raise --memory-limit");
}

}  // namespace abreast::engine
