#include "common/parallel.h"

#include <ATen/Parallel.h>
#include <sched.h>

#include <future>

// This is declared here because clang-tidy cannot parse GCC's omp.h, and has none of its own.
extern "C" void omp_set_num_threads(int count);

namespace recipes {
namespace {

int64_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

at::Tensor padded_stack(const std::vector<abreast::Tensors>& samples, size_t part) {
  std::vector<int64_t> shape = samples.front()[part].sizes().vec();
  if (!shape.empty()) {
    for (const abreast::Tensors& sample : samples)
      shape[0] = std::max(shape[0], sample[part].size(0));
  }
  shape.insert(shape.begin(), std::ssize(samples));
  at::Tensor all = samples.front()[part].new_zeros(shape);
  for (int64_t row = 0; row < shape[0]; ++row) {
    const at::Tensor& own = samples[row][part];
    (own.dim() == 0 ? all[row] : all[row].narrow(0, 0, own.size(0))).copy_(own);
  }
  return all;
}

}  // namespace

void parallel_for(int64_t count, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  const auto run_tasks = [&] {
    // Without this, LibTorch would start a pool of OpenMP threads for each of these threads.
    at::internal::lazy_init_num_threads();
    omp_set_num_threads(1);
    for (int64_t index = next++; index < count; index = next++) work(index);
  };
  if (usable_cores() == 1) {
    run_tasks();
    return;
  }
  std::vector<std::future<void>> threads(std::min(count, usable_cores()));
  for (std::future<void>& thread : threads) thread = std::async(std::launch::async, run_tasks);
  for (std::future<void>& thread : threads) thread.get();
}

abreast::Data make_dataset(int64_t size, MakeSample make) {
  return {size, [make = std::move(make)](const std::vector<abreast::Data::Sample>& wanted) {
            std::vector<abreast::Tensors> samples(wanted.size());
            parallel_for(std::ssize(wanted), [&](int64_t i) { samples[i] = make(wanted[i]); });
            abreast::Batch batch{{padded_stack(samples, 0)}, {}};
            for (size_t part = 1; part < samples.front().size(); ++part)
              batch.labels.push_back(padded_stack(samples, part));
            return batch;
          }};
}

MakeSample cached(int64_t size, MakeSample make) {
  using Entry = std::pair<std::once_flag, abreast::Tensors>;
  return [make = std::move(make), entries = std::make_shared<std::vector<Entry>>(size)](
             const abreast::Data::Sample& sample) {
    Entry& entry = entries->at(sample.index);
    std::call_once(entry.first, [&] { entry.second = make(sample); });
    return entry.second;
  };
}

}  // namespace recipes
