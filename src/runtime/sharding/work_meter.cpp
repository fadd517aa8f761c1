#include "runtime/sharding/work_meter.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <map>
#include <mutex>

#include "runtime/sharding/storage.h"

namespace abreast::engine::sharding {
namespace {

using Inputs = c10::ArrayRef<const c10::IValue>;

struct MeterState {
  std::mutex mutex;
  std::vector<Division*> open;
  std::atomic<Division*> division = nullptr;                      // the last of those
  std::map<uint64_t, std::pair<uint64_t, double>> divided_nodes;  // by their end: first, factor
  std::function<std::string()> locate;
};

MeterState& meter() {
  static auto* const state = new MeterState();  // Python's function must not outlive Python
  return *state;
}

thread_local std::optional<double> divided_by;
thread_local int product_depth = 0;

double elements(const c10::IValue& tensor) {
  return static_cast<double>(tensor.toTensor().numel());
}

double size_at(const c10::IValue& tensor, int64_t axis) {
  return static_cast<double>(std::max<int64_t>(1, tensor.toTensor().size(axis)));
}

// Each value on the side that has the weight's first axis as its channels meets one slice of it.
double convolution_flops(const c10::IValue& side, const c10::IValue& weight) {
  return 2 * elements(side) * elements(weight) / size_at(weight, 0);
}

double recurrence_flops(const c10::IValue& input, double weights) {
  return 2 * elements(input) / size_at(input, -1) * weights;
}

std::optional<double> flops_of(std::string_view name, Inputs in) {
  const auto product = [&](size_t first) {
    return 2 * elements(in[first]) * size_at(in[first + 1], -1);
  };
  const double passes = name.ends_with("backward") ? 2 : 1;
  if (name == "mm" || name == "bmm") return product(0);
  if (name == "addmm" || name == "baddbmm") return product(1);
  if (name == "mv") return 2 * elements(in[0]);
  if (name == "_grouped_mm") return product(0);
  if (name == "convolution") {
    if (in[6].toBool()) return convolution_flops(in[0], in[1]);
    const double strides = c10::multiply_integers(in[3].toIntVector());
    return convolution_flops(in[0], in[1]) / size_at(in[0], 1) * size_at(in[1], 0) / strides;
  }
  if (name == "convolution_backward")
    return 2 * convolution_flops(in[in[7].toBool() ? 1 : 0], in[2]);
  if (name.starts_with("_scaled_dot_product") && !name.ends_with("math")) {
    const size_t query = passes > 1 ? 1 : 0;
    return passes * 4 * elements(in[query]) * size_at(in[query + 1], -2);
  }
  if (name.starts_with("mkldnn_rnn_layer"))
    return passes * recurrence_flops(in[0], elements(in[1]) + elements(in[2]));
  if (name == "_cudnn_rnn" || name == "_cudnn_rnn_backward") {
    double weights = 0;
    for (const c10::IValue& weight : in[1].toListRef()) weights += elements(weight);
    return passes * recurrence_flops(in[0], weights);
  }
  return std::nullopt;
}

std::optional<double> current_factor() {
  const auto node = torch::autograd::get_current_node();
  if (divided_by || !node) return divided_by;
  const std::scoped_lock lock(meter().mutex);
  const auto found = meter().divided_nodes.upper_bound(node->sequence_nr());
  if (found == meter().divided_nodes.end() || found->second.first > node->sequence_nr())
    return std::nullopt;
  return found->second.second;
}

void add_whole(WholeOperator entry) {
  const auto node = torch::autograd::get_current_node();
  if (node || meter().locate) entry.source = node ? node->name() : meter().locate();
  if (entry.source.starts_with("torch::autograd::CppNode")) entry.source = "the backward pass";
  const std::scoped_lock lock(meter().mutex);
  if (Division* division = meter().division) division->add(entry);
}

void count_product(std::string_view operation, double flops) {
  if (meter().division == nullptr || product_depth > 0) return;
  const std::optional<double> factor = current_factor();
  if (!factor) {
    add_whole({.name = std::string(operation), .flops = flops});
    return;
  }
  const std::scoped_lock lock(meter().mutex);
  if (Division* division = meter().division) division->divided_flops += flops * *factor;
}

// An operator on sharded tensors is counted when it comes again with plain ones.
std::unique_ptr<at::ObserverContext> begin_operator(const at::RecordFunction& call) {
  constexpr std::string_view kNamespace = "aten::";
  std::string_view name = call.name();
  const auto is_sharded = [](const c10::IValue& input) {
    return input.isTensor() && input.toTensor().key_set().has(kKey);
  };
  if (!name.starts_with(kNamespace) || std::ranges::any_of(call.inputs(), is_sharded))
    return nullptr;
  name.remove_prefix(kNamespace.size());
  const std::optional<double> flops = flops_of(name, call.inputs());
  if (!flops) return nullptr;
  count_product(name, *flops);
  ++product_depth;
  struct Counted final : at::ObserverContext {};
  return std::make_unique<Counted>();
}

void end_operator(const at::RecordFunction& /*call*/, at::ObserverContext* counted) {
  if (counted != nullptr) --product_depth;
}

}  // namespace

// Autograd carries a thread's callbacks to its own threads.
WorkMeter::WorkMeter(Division& division)
    : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(begin_operator, end_operator)
                                               .needsInputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))),
      division_(division) {
  meter().open.push_back(&division);
  meter().division = &division;
}

WorkMeter::~WorkMeter() {
  at::removeCallback(callback_);
  std::erase(meter().open, &division_);
  meter().division = meter().open.empty() ? nullptr : meter().open.back();
}

void set_source_locator(std::function<std::string()> locate) {
  meter().locate = std::move(locate);
}

DividedWork::DividedWork(double factor)
    : outer_(std::exchange(divided_by, factor)), first_node_(at::sequence_number::peek()) {}

DividedWork::~DividedWork() {
  if (meter().division != nullptr && at::sequence_number::peek() > first_node_) {
    const std::scoped_lock lock(meter().mutex);
    meter().divided_nodes[at::sequence_number::peek()] = {first_node_, *divided_by};
  }
  divided_by = outer_;
}

OwnProduct::OwnProduct(std::string_view operation, double flops) {
  count_product(operation, flops);
  ++product_depth;
}

OwnProduct::~OwnProduct() {
  --product_depth;
}

void count_gather(std::string_view operation, int64_t bytes) {
  if (meter().division != nullptr)
    add_whole({.name = std::string(operation), .gathered_bytes = static_cast<double>(bytes)});
}

}  // namespace abreast::engine::sharding
