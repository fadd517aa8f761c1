#include "train/trainer/replica_check.h"

#include <ATen/ops/stack.h>

#include <bit>
#include <set>

#include "base/text.h"
#include "runtime/worker/broadcast.h"

namespace abreast::engine {
namespace {

constexpr double kAbsent = 0.5;     // no checksum has a fraction
constexpr double kRounding = 1e-4;  // of a tensor's largest value
constexpr double kHalfRounding = 1e-2;

// By parameter, the sum of its bits. This makes the host wait for the device once.
std::vector<double> checksums(const ModelPart& model) {
  static const std::map<size_t, at::ScalarType> kWords{
      {1, at::kChar}, {2, at::kShort}, {4, at::kInt}};
  const std::vector<Parameter>& parameters = model.graph().parameters;
  Tensors sums;
  std::vector<ParameterId> ids;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const at::Tensor value = model.store().own_run(id).tensor;
    const bool is_weight =
        !parameters[id].is_buffer && parameters[id].role != Parameter::Role::statistic;
    if (!value.defined() || !is_weight) continue;
    // A sum in the elements' own width makes no copy of them.
    const at::ScalarType word = kWords.at(std::min<size_t>(value.itemsize(), 4));
    sums.push_back(value.view(word).sum(word).to(model.worker().device, at::kInt));
    ids.push_back(id);
  }
  std::vector<double> all(parameters.size(), kAbsent);
  const at::Tensor host = sums.empty() ? at::Tensor() : at::stack(sums).cpu();
  for (size_t i = 0; i < ids.size(); ++i) all[ids[i]] = host.const_data_ptr<int32_t>()[i];
  return all;
}

// Takes the first holder's values, and returns how far this worker's were from those, unless that
// was rounding.
std::optional<double> take_first(const at::Tensor& value, Communicator& holders,
                                 c10::Device device) {
  double gap = 0;
  double largest = 0;
  const at::ScalarType wide = c10::promoteTypes(value.scalar_type(), at::kFloat);
  for (const at::Tensor& own : value.split(1 << 16)) {
    const at::Tensor sent = own.to(device, /*non_blocking=*/false, /*copy=*/true);
    holders.broadcast(sent.view(at::kByte), 0).wait();
    const at::Tensor first = sent.to(own.device(), wide);
    gap = std::max(gap, first.sub(own).abs().nan_to_num_(INFINITY).max().item<double>());
    largest = std::max(largest, first.abs().max().item<double>());
    own.copy_(sent);
  }
  return gap <= (value.itemsize() < 4 ? kHalfRounding : kRounding) * largest ? std::nullopt
                                                                             : std::optional(gap);
}

Error drift(const Worker& worker, const std::string& difference) {
  return Error(Failure::user, "the workers have drifted apart by step {}: {}", worker.step,
               difference)
      .with_hint(
          "every worker must change the model and the optimizer alike. Load weights in all of "
          "them, and let nothing that trains depend on the rank or on the time");
}

void compare_settings(const Worker& worker, const std::vector<std::string>& names,
                      const std::string& settings) {
  const std::vector<std::string> first = split(broadcast_bytes(worker, settings), '\n');
  const std::vector<std::string> own = split(settings, '\n');
  const auto [theirs, ours] = std::ranges::mismatch(first, own);
  if (theirs == first.end() && ours == own.end()) return;
  const std::string missing = "there is no such setting";
  throw drift(worker, fmt::format("on {} {}, and on {} {}", names[worker.leader],
                                  theirs == first.end() ? missing : *theirs, names[worker.id],
                                  ours == own.end() ? missing : *ours));
}

}  // namespace

bool is_replica_check_due(int64_t step) {
  return step > 0 && (step % 128 == 0 || std::has_single_bit(static_cast<uint64_t>(step)));
}

void check_replicas(const ModelPart& model, const Topology& topology,
                    const std::function<std::string()>& list_settings) {
  const Worker& worker = model.worker();
  if (worker.active.size() == 1) return;
  const std::vector<std::string> names = topology.names();
  const std::string settings = list_settings ? list_settings() : "";
  std::vector<double> own = checksums(model);
  own.push_back(RandomKey(0).with(settings).uniform(0));
  const auto rows = worker.gather(worker.active, own);
  // The others wait in this, so that only a worker that knows the difference speaks.
  const auto wait_for_others = [&] { worker.gather(worker.active, {0}); };

  if (std::ranges::any_of(rows, [&](const auto& row) { return row.back() != rows[0].back(); })) {
    compare_settings(worker, names, settings);
    wait_for_others();
  }
  for (ParameterId id = 0; id < std::ssize(model.graph().parameters); ++id) {
    // Of a pooled parameter, only the workers at the same place in their groups hold the same.
    const size_t places = model.store().is_pooled(id) ? model.plan().pooling.fractions.size() : 1;
    const size_t own_place = rank_in(worker.active, worker.id) % places;
    Group holders;
    std::set<std::pair<size_t, double>> sums;
    for (size_t rank = 0; rank < rows.size(); ++rank) {
      if (rows[rank][id] == kAbsent) continue;
      if (rank % places == own_place) holders.push_back(worker.active[rank]);
      sums.emplace(rank % places, rows[rank][id]);
    }
    if (sums.size() <= places) continue;
    const at::Tensor value = model.store().own_run(id).tensor;
    const std::optional<double> gap =
        own[id] == kAbsent || value.numel() == 0
            ? std::nullopt
            : take_first(value, worker.connect(holders), worker.device);
    if (gap) {
      throw drift(worker, fmt::format("{} differs by {:.3g} between {} and {}",
                                      model.graph().parameters[id].name, *gap, names[holders[0]],
                                      names[worker.id]));
    }
    wait_for_others();
  }
}

}  // namespace abreast::engine
