#include "runtime/comm/communicator.h"

#include <ATen/ops/tensor.h>
#include <string_view>

namespace abreast::engine {
namespace {

void require(bool condition, std::string_view operation, std::string_view need) {
  if (!condition) throw internal_error("{} needs {}", operation, need);
}

}  // namespace

Work Communicator::all_reduce(const at::Tensor& tensor) {
  require(tensor.is_contiguous(), "all_reduce", "a contiguous tensor");
  require(tensor.is_floating_point() && tensor.scalar_type() != at::kHalf, "all_reduce",
          "bfloat16, float32 or float64");
  return tensor.numel() == 0 ? Work() : start_all_reduce(tensor);
}

Work Communicator::reduce_scatter(const at::Tensor& tensor) {
  require(tensor.is_contiguous() && tensor.scalar_type() == at::kFloat, "reduce_scatter",
          "a contiguous float32 tensor");
  require(tensor.numel() % size_ == 0, "reduce_scatter", "an equal part for each rank");
  return tensor.numel() == 0 ? Work() : start_reduce_scatter(tensor.view(-1));
}

Work Communicator::all_gather(const at::Tensor& mine, const at::Tensor& all) {
  require(mine.is_contiguous() && all.is_contiguous(), "all_gather", "contiguous tensors");
  require(all.dtype() == mine.dtype() && all.numel() == size_ * mine.numel(), "all_gather",
          "room for one copy from each rank");
  return mine.numel() == 0 ? Work() : start_all_gather(mine.view(-1), all.view(-1));
}

Work Communicator::broadcast(const at::Tensor& tensor, int root) {
  require(tensor.is_contiguous(), "broadcast", "a contiguous tensor");
  require(root >= 0 && root < size_, "broadcast", "a root within the group");
  return tensor.numel() == 0 ? Work() : start_broadcast(tensor, root);
}

Work Communicator::exchange(const std::vector<Transfer>& sends,
                            const std::vector<Transfer>& receives) {
  for (const auto* transfers : {&sends, &receives}) {
    for (const auto& [peer, tensor] : *transfers) {
      require(tensor.is_contiguous() && tensor.numel() > 0, "exchange",
              "contiguous tensors that are not empty");
      require(peer >= 0 && peer < size_ && peer != rank_, "exchange", "other ranks as peers");
    }
  }
  return sends.empty() && receives.empty() ? Work() : start_exchange(sends, receives);
}

std::vector<std::vector<double>> gather_numbers(Communicator& group, c10::Device device,
                                                const std::vector<double>& mine) {
  const at::Tensor offered = at::tensor(mine, at::kDouble).to(device);
  const at::Tensor all = offered.new_empty({group.size(), std::ssize(mine)});
  group.all_gather(offered, all).wait();
  const at::Tensor host = all.cpu();
  group.confirm();
  std::vector<std::vector<double>> rows;
  for (const at::Tensor& row : host.unbind()) {
    rows.emplace_back(row.const_data_ptr<double>(), row.const_data_ptr<double>() + mine.size());
  }
  return rows;
}

std::vector<std::string> gather_texts(Communicator& group, c10::Device device,
                                      std::string_view mine) {
  const auto sizes = gather_numbers(group, device, {static_cast<double>(mine.size())});
  std::vector<double> letters(mine.begin(), mine.end());
  letters.resize(static_cast<size_t>(std::ranges::max(sizes).front()) + 1);
  std::vector<std::string> texts;
  for (const std::vector<double>& row : gather_numbers(group, device, letters))
    texts.emplace_back(row.begin(), std::ranges::find(row, 0));
  return texts;
}

}  // namespace abreast::engine
