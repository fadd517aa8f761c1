#include "runtime/profiler/node_profiler.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <map>

#include "base/prefetcher.h"
#include "runtime/device/gpu_errors.h"
#include "runtime/device/stopwatch.h"
#include "runtime/executor/elements.h"
#include "runtime/executor/precision.h"
#include "runtime/executor/sharing.h"
#include "runtime/memory/arena.h"

namespace abreast::engine {
namespace {

// After the first two batch sizes, the profiler begins no size that would take its total time past
// this.
constexpr double kBudgetSeconds = 1.3;

struct Reading {
  double forward_seconds = 0;
  double backward_seconds = 0;
  double saved_bytes = 0;  // beyond its inputs and outputs
  double scratch_bytes = 0;
};

// Which of its inputs and outputs a node holds on to, and which outputs are views of an input.
struct Holding {
  std::vector<bool> inputs;
  std::vector<bool> outputs;
  std::vector<bool> views;
};

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Returns false if memory ran out.
bool if_it_fits(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const OutOfMemory&) {
    return false;
  } catch (const c10::Error& error) {
    if (!gpu_memory_problem(error.what_without_backtrace())) throw;
    return false;
  }
}

class NodeProfiler {
 public:
  NodeProfiler(const Workload& workload, c10::Device device, DeviceMemory& memory)
      : workload_(workload),
        graph_(workload.graph),
        device_(device),
        memory_(memory),
        training_(workload.prepare_update),
        needs_gradient_(graph_.values_needing_gradients()),
        readings_(graph_.nodes.size() + 1),
        holdings_(graph_.nodes.size()) {
    std::map<std::string, size_t> first;
    for (size_t id = 0; id < graph_.nodes.size(); ++id) {
      like_.push_back(
          graph_.nodes[id].recipe.empty() ? id : first.emplace(signature(id), id).first->second);
    }
    like_.push_back(graph_.nodes.size());
  }

  DeviceKind run(int64_t memory_bytes) {
    const std::vector<int64_t>& sizes = workload_.batch_sizes;
    double left = kBudgetSeconds;
    for (size_t point = 0; point < sizes.size(); ++point) {
      const double start = budget_clock();
      const double once = measure_all(point);
      const double took = budget_clock() - start;
      left -= took;
      if (point == 0 || point + 1 == sizes.size()) continue;
      // The next size has fewer runs, but at least two, and it touches that much more memory for
      // the first time.
      const double growth =
          static_cast<double>(sizes[point + 1]) / static_cast<double>(sizes[point]);
      if (growth * std::max(2 * once, took / 2) > left) break;
    }
    DeviceKind kind{.batch_sizes = sizes};
    const std::vector<double> kept = kept_output_bytes();
    for (size_t id = 0; id < readings_.size(); ++id)
      kind.nodes.push_back(cost(id, kept[id], memory_bytes));
    measure_step(kind, memory_bytes);
    return kind;
  }

 private:
  // On a GPU the first run of each size loads code and picks algorithms, which may take seconds and
  // says nothing of the next size. If that counted, only the smallest would be measured, at which
  // no second card seems to pay.
  double budget_clock() const {
    return wall_seconds(device_) - (device_.is_cpu() ? 0 : warm_up_seconds_);
  }

  // The median of a few runs, after one to warm up.
  Reading typical(const std::function<Reading()>& run) {
    const double start = wall_seconds(device_);
    Reading reading = run();
    warm_up_seconds_ += wall_seconds(device_) - start;
    std::vector<double> forward;
    std::vector<double> backward;
    for (double spent = 0; forward.size() < 9 && spent < (forward.size() < 3 ? 0.1 : 0.002);) {
      reading = run();
      forward.push_back(reading.forward_seconds);
      backward.push_back(reading.backward_seconds);
      spent += reading.forward_seconds + reading.backward_seconds;
    }
    return {median(forward), median(backward), reading.saved_bytes, reading.scratch_bytes};
  }

  std::string signature(size_t id) const {
    const Node& node = graph_.nodes[id];
    std::string text = node.recipe + std::string(precision_name(node.precision));
    for (const ValueId input : node.inputs) {
      text += format_shape(graph_.values[input]) + (needs_gradient_[input] ? "+" : "-");
    }
    for (const ParameterId parameter : node.parameters)
      text += format_shape(graph_.parameters[parameter].shape);
    return text;
  }

  // The value is a valid index, label and probability, and is far from any denormal.
  at::Tensor made_up(const Shape& shape, at::ScalarType type = at::kFloat) const {
    return at::full(shape, 0.01, at::TensorOptions(type).device(device_));
  }

  // From the example, if there is one.
  Tensors made_up(const std::vector<ValueId>& values, int64_t samples,
                  const Tensors& example = {}) const {
    if (!example.empty()) return repeated(example, samples, device_);
    Tensors tensors;
    for (const ValueId value : values) {
      tensors.push_back(made_up(batched(samples, graph_.values[value])).to(type_of(graph_, value)));
    }
    return tensors;
  }

  // Returns the time of one run of them all.
  double measure_all(size_t point) {
    const int64_t size = workload_.batch_sizes[point];
    Step step{training_, {}, size, {0, size}};
    step.sharing = share_with_mirror(size, workload_.whole_batch_size, workload_.batch_norm);
    double seconds = 0;
    for (size_t id = 0; id < readings_.size(); ++id) {
      workload_.heartbeat.enter(Phase::setting_up, "profiling");
      if (like_[id] != id || readings_[id].size() != point) continue;
      if_it_fits([&] {
        readings_[id].push_back(id < graph_.nodes.size() ? measure_node(id, step)
                                                         : measure_loss(step));
        seconds += readings_[id].back().forward_seconds + readings_[id].back().backward_seconds;
      });
    }
    return seconds;
  }

  Reading measure_node(size_t id, const Step& step) {
    const Node& node = graph_.nodes[id];
    Call fresh{.step = step,
               .backward_follows = training_ && graph_.has_gradient(id, needs_gradient_),
               .device = device_};
    for (const ParameterId parameter : node.parameters) {
      const Parameter& declared = graph_.parameters[parameter];
      const bool learns = training_ && declared.role == Parameter::Role::trainable;
      fresh.parameters.push_back(made_up(declared.shape, type_of(declared)));
      fresh.gradients.push_back(learns ? fresh.parameters.back().clone() : at::Tensor());
    }
    for (const ValueId input : node.inputs) fresh.wants_gradient.push_back(needs_gradient_[input]);
    return typical([&] { return run_node(node, fresh, holdings_[id]); });
  }

  Reading run_node(const Node& node, Call call, Holding& holding) {
    const int64_t samples = call.step.batch_size;
    const int64_t idle = memory_.used_bytes();
    memory_.reset_peak();
    Tensors inputs = made_up(node.inputs, samples, node.operation->example_inputs());
    double start = work_seconds(device_);
    Tensors outputs = run_forward(graph_, node, call, inputs);
    Reading reading{.forward_seconds = work_seconds(device_) - start};

    holding = {};
    for (const at::Tensor& output : outputs) {
      holding.views.push_back(
          std::ranges::any_of(inputs, [&](const at::Tensor& x) { return output.is_alias_of(x); }));
    }
    std::vector<WeakStorage> storages;
    for (const Tensors* tensors : {&inputs, &outputs}) {
      for (const at::Tensor& tensor : *tensors)
        storages.push_back(tensor.storage().getWeakStorageImpl());
    }
    inputs.clear();
    outputs.clear();
    int64_t held = 0;
    for (size_t i = 0; i < storages.size(); ++i) {
      const bool is_input = i < node.inputs.size();
      const auto storage = storages[i].lock();
      (is_input ? holding.inputs : holding.outputs).push_back(storage.defined());
      if (storage && (is_input || !holding.views[i - node.inputs.size()]))
        held += static_cast<int64_t>(storage->nbytes());
    }
    storages.clear();
    const int64_t kept = memory_.used_bytes() - idle;
    reading.saved_bytes = static_cast<double>(std::max<int64_t>(0, kept - held));

    if (call.backward_follows) {
      const Tensors gradients = made_up(node.outputs, samples);
      start = work_seconds(device_);
      run_backward(graph_, node, call, gradients);
      reading.backward_seconds = work_seconds(device_) - start;
    }
    reading.scratch_bytes = static_cast<double>(memory_.peak_bytes() - idle - kept);
    return reading;
  }

  Reading measure_loss(const Step& step) {
    if (!workload_.prepare_loss) return {};
    const auto run_loss = workload_.prepare_loss(step);
    return typical([&] {
      const int64_t idle = memory_.used_bytes();
      memory_.reset_peak();
      const Tensors outputs = made_up(graph_.outputs, step.batch_size);
      const double start = work_seconds(device_);
      run_loss(outputs);
      return Reading{.forward_seconds = work_seconds(device_) - start,
                     .scratch_bytes = static_cast<double>(memory_.peak_bytes() - idle)};
    });
  }

  // For each node, one sample's bytes of those outputs that anyone holds. Each is counted once,
  // where it is made.
  std::vector<double> kept_output_bytes() const {
    std::vector<double> bytes(readings_.size());
    std::vector<bool> is_held(graph_.values.size());
    for (size_t id = graph_.nodes.size(); id-- > 0;) {
      const Node& node = graph_.nodes[id];
      const Holding& holding = holdings_[like_[id]];
      for (size_t i = 0; i < holding.outputs.size(); ++i) {
        if (!holding.outputs[i] && !is_held[node.outputs[i]]) continue;
        if (holding.views[i]) is_held[node.inputs.front()] = true;
        if (!holding.views[i])
          bytes[id] += static_cast<double>(graph_.sample_bytes(node.outputs[i]));
      }
      for (size_t i = 0; i < holding.inputs.size(); ++i) {
        if (holding.inputs[i]) is_held[node.inputs[i]] = true;
      }
    }
    return bytes;
  }

  NodeCost cost(size_t id, double kept_output_bytes, int64_t memory_bytes) const {
    const std::vector<Reading>& readings = readings_[like_[id]];
    const std::vector<int64_t>& sizes = workload_.batch_sizes;
    const auto series = [&](double Reading::* field) {
      std::vector<double> values(sizes.size());
      for (size_t point = 0; point < sizes.size() && !readings.empty(); ++point) {
        const size_t last = std::min(point, readings.size() - 1);
        // The slope is taken over a wide base, or noise would set it.
        size_t base = last;
        while (base > 0 && 3 * sizes[base] > sizes[last]) --base;
        const double slope = base == last ? readings[last].*field
                                          : (readings[last].*field - readings[base].*field) /
                                                static_cast<double>(sizes[last] - sizes[base]);
        values[point] = readings[last].*field +
                        std::max(0.0, slope) * static_cast<double>(sizes[point] - sizes[last]);
      }
      return values;
    };
    NodeCost cost{series(&Reading::forward_seconds), series(&Reading::backward_seconds),
                  series(&Reading::saved_bytes), series(&Reading::scratch_bytes)};
    for (size_t point = 0; point < sizes.size(); ++point) {
      cost.kept_bytes[point] += kept_output_bytes * static_cast<double>(sizes[point]);
      if (readings.empty()) cost.scratch_bytes[point] = static_cast<double>(memory_bytes);
    }
    return cost;
  }

  double update_seconds(int64_t weights) {
    const Graph graph{.parameters = {{.shape = {weights}}}};
    const ParameterStore store(graph, {.buckets = {{{0}, {0}}}}, {.device = device_});
    const auto update = workload_.prepare_update(store);
    return typical([&] {
             const double start = work_seconds(device_);
             update();
             return Reading{.forward_seconds = work_seconds(device_) - start};
           })
        .forward_seconds;
  }

  void measure_step(DeviceKind& kind, int64_t memory_bytes) {
    // This times the hand-over of a batch from the loader's thread.
    constexpr int64_t kHandOvers = 20;
    Prefetcher<int64_t> prefetcher(kHandOvers + 2, [](int64_t index) { return index; });
    std::vector<double> hand_overs;
    for (int64_t i = 0; i < kHandOvers / 2; ++i) {
      const double start = wall_seconds(c10::kCPU);
      for (size_t j = 0; j < Prefetcher<int64_t>::kDepth; ++j) prefetcher.next();
      hand_overs.push_back(wall_seconds(c10::kCPU) - start);
    }
    kind.step_seconds = median(hand_overs);
    if (!training_) return;

    // The update is timed on as many weights as the model has, or else on enough to overflow the
    // cache as those would.
    const int64_t weights = std::max<int64_t>(
        2, std::min({graph_.weight_count(), memory_bytes / 32, int64_t{1} << 23}));
    if_it_fits([&] {
      const double fixed = update_seconds(1);
      kind.step_seconds += fixed;
      kind.update_seconds_per_weight =
          std::max(0.0, update_seconds(weights) - fixed) / static_cast<double>(weights);
    });
  }

  const Workload& workload_;
  const Graph& graph_;
  c10::Device device_;
  DeviceMemory& memory_;
  bool training_;
  std::vector<bool> needs_gradient_;
  // By node, with the loss after them.
  std::vector<size_t> like_;  // the first that costs the same, and is measured for both
  std::vector<std::vector<Reading>> readings_;
  std::vector<Holding> holdings_;
  double warm_up_seconds_ = 0;
};

}  // namespace

DeviceKind profile_nodes(const Workload& workload, c10::Device device, DeviceMemory& memory,
                         int64_t memory_bytes) {
  return NodeProfiler(workload, device, memory).run(memory_bytes);
}

}  // namespace abreast::engine
