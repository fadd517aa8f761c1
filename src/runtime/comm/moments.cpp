#include "runtime/comm/moments.h"

namespace abreast::engine {

Moments merge_moments(Communicator& group, const at::Tensor& mine) {
  const at::Tensor all = mine.new_empty({group.size(), 3, mine.size(1)});
  group.all_gather(mine, all).wait();
  const at::Tensor counts = all.select(1, 0);
  const at::Tensor means = all.select(1, 1);
  const at::Tensor total = counts.sum(0).clamp_min_(1);
  const at::Tensor mean = counts.div(total).mul_(means).sum(0);
  return {mean, all.select(1, 2).addcmul(counts, means.sub(mean).square_()).sum(0).div_(total),
          total};
}

}  // namespace abreast::engine
