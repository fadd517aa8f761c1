#include "detect/slots.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

namespace recipes::detect {
namespace {

using abreast::Tensors;

// A slot that overlaps an object this well is not told that it has none.
constexpr double kForgivenIou = 0.5;

// A row for each object. The batch's padding has no weight, and its box no area.
constexpr size_t kBoxes = 0;    // left, top, right and bottom
constexpr size_t kSlots = 1;    // the one that is to find it
constexpr size_t kTargets = 2;  // that slot's values
constexpr size_t kWeights = 3;  // 1, or 0 with no slot; and its box's, which is more if it is small

// (samples, a, 4) with (samples, b, 4), to (samples, a, b).
at::Tensor overlaps(const at::Tensor& a, const at::Tensor& b) {
  const Tensors first = a.movedim(2, 0).unsqueeze(3).contiguous().unbind();
  const Tensors second = b.movedim(2, 0).unsqueeze(2).contiguous().unbind();
  const auto shared = [&](int axis) {
    return first[axis + 2]
        .minimum(second[axis + 2])
        .sub_(first[axis].maximum(second[axis]))
        .clamp_min_(0);
  };
  const auto area = [](const Tensors& box) { return box[2].sub(box[0]).mul_(box[3].sub(box[1])); };
  const at::Tensor both = shared(0).mul_(shared(1));
  return both.div(area(first).add(area(second)).sub_(both).clamp_min_(1e-9));
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  return at::softplus(logits).sub(logits.mul(targets));
}

}  // namespace

Slots::Slots(Design design) : design_(std::move(design)) {
  std::vector<double> priors;
  for (int64_t scale = 0; scale < design_.scales(); ++scale) {
    const int64_t stride = Design::stride_of(scale);
    const int64_t columns = design_.size.width / stride;
    for (int64_t i = 0; i < design_.size.height / stride * columns * kAnchorsPerScale; ++i) {
      const int64_t cell = i / kAnchorsPerScale;
      const Box corner = Size{cell % columns * stride, cell / columns * stride}.box();
      const Extent& anchor = design_.anchors[design_.first_anchor_of(scale) + i % kAnchorsPerScale];
      priors.insert(priors.end(), {corner.right, corner.bottom, static_cast<double>(stride),
                                   anchor.width, anchor.height});
    }
  }
  priors_ = at::tensor(priors).to(at::kFloat).view({-1, 5});
}

int64_t Slots::slot_for(const Box& box) const {
  const auto anchor =
      static_cast<int64_t>(best_anchor({box.width(), box.height()}, design_.anchors));
  int64_t before = 0;
  for (int64_t scale = 0;; ++scale) {
    const int64_t stride = Design::stride_of(scale);
    const int64_t columns = design_.size.width / stride;
    const auto cell_of = [&](double low, double high) {
      return static_cast<int64_t>((low + high) / 2) / stride;
    };
    if (anchor >= design_.first_anchor_of(scale)) {
      const int64_t cell = cell_of(box.top, box.bottom) * columns + cell_of(box.left, box.right);
      return before + cell * kAnchorsPerScale + anchor % kAnchorsPerScale;
    }
    before += design_.size.height / stride * columns * kAnchorsPerScale;
  }
}

Tensors Slots::labels_for(const Scene& scene, const Framing& framing) const {
  constexpr double kLeastSeen = 0.3;
  const int64_t rows = std::max<int64_t>(1, std::ssize(scene.objects));
  const Tensors labels{at::zeros({rows, 4}), at::zeros({rows}, at::kLong),
                       at::zeros({rows, kBoxValues + std::ssize(design_.classes)}),
                       at::zeros({rows, 2})};
  const auto set = [&](size_t label, int64_t row, std::initializer_list<double> values) {
    std::ranges::copy(values, labels[label].data_ptr<float>() + row * labels[label].size(1));
  };
  std::vector<int64_t> taken;
  for (int64_t row = 0; row < std::ssize(scene.objects); ++row) {
    const Object& object = scene.objects[row];
    const auto kind = std::ranges::find(design_.classes, object.name);
    const Box whole = framing.to_canvas(object.box);
    const Box box = whole.within(design_.size.box());
    if (kind == design_.classes.end() || box.area() == 0) continue;
    set(kBoxes, row, {box.left, box.top, box.right, box.bottom});
    const int64_t slot = slot_for(box);
    if (object.is_difficult || box.area() < kLeastSeen * whole.area() ||
        std::ranges::count(taken, slot) > 0)
      continue;

    labels[kSlots].data_ptr<int64_t>()[row] = taken.emplace_back(slot);
    const auto prior = priors_.accessor<float, 2>()[slot];
    set(kTargets, row,
        {((box.left + box.right) / 2 - prior[0]) / prior[2],
         ((box.top + box.bottom) / 2 - prior[1]) / prior[2], std::log(box.width() / prior[3]),
         std::log(box.height() / prior[4]), 1});
    labels[kTargets].accessor<float, 2>()[row][kBoxValues + (kind - design_.classes.begin())] = 1;
    set(kWeights, row, {1, 2 - box.area() / design_.size.box().area()});
  }
  return labels;
}

at::Tensor Slots::by_slot(const Tensors& outputs) const {
  Tensors scales;
  for (const at::Tensor& output : outputs)
    scales.push_back(
        output.flatten(-3).unflatten(-1, {-1, kBoxValues + std::ssize(design_.classes)}));
  return at::cat(scales, -2);
}

at::Tensor Slots::boxes_of(const at::Tensor& values) const {
  const at::Tensor priors =
      priors_.to(values.device(), /*dtype=*/at::kFloat, /*non_blocking=*/true);
  const at::Tensor middle =
      values.narrow(-1, 0, 2).sigmoid().mul_(priors.narrow(1, 2, 1)).add_(priors.narrow(1, 0, 2));
  const at::Tensor half =
      values.narrow(-1, 2, 2).clamp_max(10).exp_().mul_(priors.narrow(1, 3, 2)).div_(2);
  return at::cat({middle.sub(half), middle.add(half)}, -1);
}

at::Tensor Slots::loss(const Tensors& outputs, const Tensors& labels) const {
  const at::Tensor values = by_slot(outputs);
  const at::Tensor has_slot = labels[kWeights].select(2, 0);
  const at::Tensor is_taken =
      values.new_zeros({values.size(0), values.size(1)}).scatter_add_(1, labels[kSlots], has_slot);
  const at::Tensor is_empty = overlaps(boxes_of(values.detach()), labels[kBoxes])
                                  .amax(2)
                                  .le(kForgivenIou)
                                  .logical_and_(is_taken.eq(0));
  const at::Tensor false_alarms = at::softplus(values.select(2, 4)).mul(is_empty).sum(1);

  const at::Tensor& targets = labels[kTargets];
  const Tensors found =
      values.gather(1, labels[kSlots].unsqueeze(2).expand_as(targets)).tensor_split({2, 4}, 2);
  const Tensors wanted = targets.tensor_split({2, 4}, 2);
  const at::Tensor where =
      cross_entropy(found[0], wanted[0]).add(found[1].sub(wanted[1]).square(), 0.5).sum(2);
  const at::Tensor what = cross_entropy(found[2], wanted[2]).sum(2);
  return false_alarms.add(where.mul(labels[kWeights].select(2, 1)).addcmul(what, has_slot).sum(1));
}

std::vector<Detection> Slots::detections(const Tensors& outputs, double least_score) const {
  constexpr int64_t kMost = 2000;
  const at::Tensor values = by_slot(outputs);
  const at::Tensor boxes = boxes_of(values);
  const auto classes = std::ssize(design_.classes);
  const at::Tensor scores = values.narrow(1, kBoxValues, classes)
                                .sigmoid()
                                .mul_(values.narrow(1, 4, 1).sigmoid())
                                .flatten();
  const auto [best, places] = scores.topk(std::min(kMost, scores.numel()));
  std::vector<Detection> found;
  for (int64_t i = 0; i < best.numel() && best.const_data_ptr<float>()[i] >= least_score; ++i) {
    const int64_t place = places.const_data_ptr<int64_t>()[i];
    const auto box = boxes.accessor<float, 2>()[place / classes];
    found.push_back({design_.classes[place % classes],
                     {box[0], box[1], box[2], box[3]},
                     best.const_data_ptr<float>()[i]});
  }
  return found;
}

}  // namespace recipes::detect
