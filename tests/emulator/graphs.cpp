// CUDA graphs. A graph holds the work that was recorded, which refers to memory only by address.

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "runtime.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's headers name these
struct CUgraph_st {
  unsigned long long id = 0;
  cudaStream_t stream = nullptr;
  std::vector<std::function<void()>> work;
};

struct CUgraphExec_st {
  std::vector<std::function<void()>> work;
};
// NOLINTEND(readability-identifier-naming)

namespace emulator {
namespace {

thread_local std::unique_ptr<CUgraph_st> capture;

}  // namespace

bool is_capturing() {
  return capture != nullptr;
}

void do_or_record(std::function<void()> work) {
  is_capturing() ? capture->work.push_back(std::move(work)) : work();
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static std::atomic<unsigned long long> captures;
  if (stream == nullptr || is_capturing()) return noted(cudaErrorStreamCaptureUnsupported);
  capture = std::make_unique<CUgraph_st>(++captures, stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = capture.release();
  return *graph != nullptr ? cudaSuccess : noted(cudaErrorStreamCaptureUnmatched);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_active = is_capturing() && capture->stream == stream;
  *status = is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (is_capturing() && id != nullptr) *id = capture->id;
  if (graph != nullptr) *graph = capture.get();
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *ready = new CUgraphExec_st{graph->work};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t) {
  for (const std::function<void()>& work : ready->work) work();
  return launch();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  delete ready;
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
