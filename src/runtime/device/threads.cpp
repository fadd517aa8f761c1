#include "runtime/device/threads.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace abreast::engine {

Parts::Parts(int64_t total, int64_t least_size)
    : total_(total), count_(std::clamp<int64_t>(total / least_size, 1, at::get_num_threads())) {}

void Parts::run(const std::function<void(int64_t, Range)>& work) const {
  at::parallel_for(0, count_, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) work(part, even_part(total_, count_, part));
  });
}

}  // namespace abreast::engine
