#include "runtime/executor/state_transfer.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace abreast::engine {

void fill_from_host(const at::Tensor& tensor, const std::function<void(std::span<float>)>& fill) {
  const at::Tensor host = tensor.is_cpu() ? tensor : at::empty(tensor.sizes(), at::kFloat);
  fill({host.data_ptr<float>(), static_cast<size_t>(host.numel())});
  if (!tensor.is_cpu()) tensor.copy_(host);
}

StateGatherer::StateGatherer(const Graph& graph, const ParameterStore& store, Communicator& group,
                             Group devices, Heartbeat& heartbeat)
    : graph_(graph),
      store_(store),
      group_(group),
      devices_(std::move(devices)),
      heartbeat_(heartbeat) {}

void StateGatherer::gather(ParameterId whole, const Runs& runs_of, const Take& take) {
  constexpr int64_t kChunkElements = 1 << 16;
  for (const ParameterId id : graph_.parts_of(whole)) {
    for (const StateRun& run : runs_of(id)) {
      for (int64_t done = 0; done < run.elements.size(); done += kChunkElements) {
        const int64_t count = std::min(kChunkElements, run.elements.size() - done);
        const at::Tensor chunk = collect(run, done, count);
        if (!is_receiver()) continue;
        take(id, {run.elements.begin + done, run.elements.begin + done + count},
             {chunk.cpu().const_data_ptr<float>(), static_cast<size_t>(count)});
        heartbeat_.tick();
      }
    }
  }
}

at::Tensor StateGatherer::collect(const StateRun& run, int64_t offset, int64_t count) {
  if (run.tensor.defined()) {
    at::Tensor chunk = run.tensor.narrow(0, offset, count);
    if (is_receiver()) return chunk;
    chunk = chunk.to(store_.options());  // it may be kept on the host
    group_.exchange({{0, chunk}}, {}).wait();
    return chunk;
  }
  if (!is_receiver()) return {};
  at::Tensor chunk = at::empty({count}, store_.options());
  group_.exchange({}, {{rank_in(devices_, run.device), chunk}}).wait();
  return chunk;
}

}  // namespace abreast::engine
