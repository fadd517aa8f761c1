#include "runtime/comm/moments.h"

namespace abreast::engine {

at::Tensor gather_rows(Communicator* group, const at::Tensor& mine) {
  if (group == nullptr) return mine.view({1, -1});
  at::Tensor all = mine.new_empty({group->size(), mine.numel()});
  group->all_gather(mine.view(-1), all).wait();
  return all;
}

Moments merge_moments(const at::Tensor& gathered) {
  const at::Tensor all = gathered.unflatten(1, {3, -1});
  const at::Tensor counts = all.select(1, 0);
  const at::Tensor means = all.select(1, 1);
  const at::Tensor total = counts.sum(0).clamp_min_(1);
  if (all.size(0) == 1) return {means[0], all[0][2].div(total), total};
  const at::Tensor mean = counts.div(total).mul_(means).sum(0);
  return {mean, all.select(1, 2).addcmul(counts, means.sub(mean).square_()).sum(0).div_(total),
          total};
}

}  // namespace abreast::engine
