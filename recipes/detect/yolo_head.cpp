#include "detect/yolo_head.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

namespace recipes::detect {
namespace {

using abreast::Tensors;

// A prediction whose IoU with some object exceeds this is left out of the no-object loss.
constexpr double kIgnoreIou = 0.5;

// These are the positions of the label tensors. Each has one row for each object. Rows that pad a
// batch have zero weight and an empty box.

// The object's box is given as left, top, right and bottom.
constexpr size_t kBoxes = 0;
// This is the index of the prior that is responsible for the object.
constexpr size_t kPriorIndices = 1;
// These are the values which that prior should predict.
constexpr size_t kTargets = 2;
// The first weight is 1 if the object has a prior and 0 otherwise. The second scales the box loss,
// and is larger for small boxes.
constexpr size_t kWeights = 3;

// Returns IoUs of shape (samples, a, b) for boxes of shapes (samples, a, 4) and (samples, b, 4).
at::Tensor pairwise_iou(const at::Tensor& a, const at::Tensor& b) {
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

YoloHead::YoloHead(ModelConfig config) : config_(std::move(config)) {
  std::vector<double> priors;
  for (int64_t scale = 0; scale < config_.scales(); ++scale) {
    const int64_t stride = ModelConfig::stride_of(scale);
    const int64_t columns = config_.size.width / stride;
    for (int64_t i = 0; i < config_.size.height / stride * columns * kAnchorsPerScale; ++i) {
      const int64_t cell = i / kAnchorsPerScale;
      const Box corner = Size{cell % columns * stride, cell / columns * stride}.box();
      const BoxSize& anchor =
          config_.anchors[config_.first_anchor_of(scale) + i % kAnchorsPerScale];
      priors.insert(priors.end(), {corner.right, corner.bottom, static_cast<double>(stride),
                                   anchor.width, anchor.height});
    }
  }
  priors_ = at::tensor(priors).to(at::kFloat).view({-1, 5});
}

int64_t YoloHead::match_prior(const Box& box) const {
  const auto anchor =
      static_cast<int64_t>(best_anchor({box.width(), box.height()}, config_.anchors));
  int64_t before = 0;
  for (int64_t scale = 0;; ++scale) {
    const int64_t stride = ModelConfig::stride_of(scale);
    const int64_t columns = config_.size.width / stride;
    const auto cell_of = [&](double low, double high) {
      return static_cast<int64_t>((low + high) / 2) / stride;
    };
    if (anchor >= config_.first_anchor_of(scale)) {
      const int64_t cell = cell_of(box.top, box.bottom) * columns + cell_of(box.left, box.right);
      return before + cell * kAnchorsPerScale + anchor % kAnchorsPerScale;
    }
    before += config_.size.height / stride * columns * kAnchorsPerScale;
  }
}

Tensors YoloHead::labels_for(const ImageRecord& record, const ImageTransform& transform) const {
  constexpr double kMinVisibleFraction = 0.3;
  const int64_t rows = std::max<int64_t>(1, std::ssize(record.objects));
  const Tensors labels{at::zeros({rows, 4}), at::zeros({rows}, at::kLong),
                       at::zeros({rows, kBoxValues + std::ssize(config_.classes)}),
                       at::zeros({rows, 2})};
  const auto set = [&](size_t label, int64_t row, std::initializer_list<double> values) {
    std::ranges::copy(values, labels[label].data_ptr<float>() + row * labels[label].size(1));
  };
  std::vector<int64_t> taken;
  for (int64_t row = 0; row < std::ssize(record.objects); ++row) {
    const Object& object = record.objects[row];
    const auto kind = std::ranges::find(config_.classes, object.name);
    const Box whole = transform.to_canvas(object.box);
    const Box box = whole.intersect(config_.size.box());
    if (kind == config_.classes.end() || box.area() == 0) continue;
    set(kBoxes, row, {box.left, box.top, box.right, box.bottom});
    const int64_t prior_index = match_prior(box);
    if (object.is_difficult || box.area() < kMinVisibleFraction * whole.area() ||
        std::ranges::count(taken, prior_index) > 0)
      continue;

    labels[kPriorIndices].data_ptr<int64_t>()[row] = taken.emplace_back(prior_index);
    const auto prior = priors_.accessor<float, 2>()[prior_index];
    set(kTargets, row,
        {((box.left + box.right) / 2 - prior[0]) / prior[2],
         ((box.top + box.bottom) / 2 - prior[1]) / prior[2], std::log(box.width() / prior[3]),
         std::log(box.height() / prior[4]), 1});
    labels[kTargets].accessor<float, 2>()[row][kBoxValues + (kind - config_.classes.begin())] = 1;
    set(kWeights, row, {1, 2 - box.area() / config_.size.box().area()});
  }
  return labels;
}

at::Tensor YoloHead::flatten_priors(const Tensors& outputs) const {
  Tensors scales;
  for (const at::Tensor& output : outputs)
    scales.push_back(
        output.flatten(-3).unflatten(-1, {-1, kBoxValues + std::ssize(config_.classes)}));
  return at::cat(scales, -2);
}

at::Tensor YoloHead::boxes_of(const at::Tensor& values) const {
  const at::Tensor priors =
      priors_.to(values.device(), /*dtype=*/at::kFloat, /*non_blocking=*/true);
  const at::Tensor middle =
      values.narrow(-1, 0, 2).sigmoid().mul_(priors.narrow(1, 2, 1)).add_(priors.narrow(1, 0, 2));
  const at::Tensor half =
      values.narrow(-1, 2, 2).clamp_max(10).exp_().mul_(priors.narrow(1, 3, 2)).div_(2);
  return at::cat({middle.sub(half), middle.add(half)}, -1);
}

at::Tensor YoloHead::loss(const Tensors& outputs, const Tensors& labels) const {
  const at::Tensor values = flatten_priors(outputs);
  const at::Tensor is_matched = labels[kWeights].select(2, 0);
  const at::Tensor is_taken = values.new_zeros({values.size(0), values.size(1)})
                                  .scatter_add_(1, labels[kPriorIndices], is_matched);
  const at::Tensor is_background = pairwise_iou(boxes_of(values.detach()), labels[kBoxes])
                                       .amax(2)
                                       .le(kIgnoreIou)
                                       .logical_and_(is_taken.eq(0));
  const at::Tensor no_object_loss = at::softplus(values.select(2, 4)).mul(is_background).sum(1);

  const at::Tensor& targets = labels[kTargets];
  const Tensors found = values.gather(1, labels[kPriorIndices].unsqueeze(2).expand_as(targets))
                            .tensor_split({2, 4}, 2);
  const Tensors wanted = targets.tensor_split({2, 4}, 2);
  const at::Tensor box_loss =
      cross_entropy(found[0], wanted[0]).add(found[1].sub(wanted[1]).square(), 0.5).sum(2);
  const at::Tensor object_loss = cross_entropy(found[2], wanted[2]).sum(2);
  return no_object_loss.add(
      box_loss.mul(labels[kWeights].select(2, 1)).addcmul(object_loss, is_matched).sum(1));
}

std::vector<Detection> YoloHead::detections(const Tensors& outputs, double min_score) const {
  constexpr int64_t kMaxDetections = 2000;
  const at::Tensor values = flatten_priors(outputs);
  const at::Tensor boxes = boxes_of(values);
  const auto classes = std::ssize(config_.classes);
  const at::Tensor scores = values.narrow(1, kBoxValues, classes)
                                .sigmoid()
                                .mul_(values.narrow(1, 4, 1).sigmoid())
                                .flatten();
  const auto [best, places] = scores.topk(std::min(kMaxDetections, scores.numel()));
  std::vector<Detection> found;
  for (int64_t i = 0; i < best.numel() && best.const_data_ptr<float>()[i] >= min_score; ++i) {
    const int64_t place = places.const_data_ptr<int64_t>()[i];
    const auto box = boxes.accessor<float, 2>()[place / classes];
    found.push_back({config_.classes[place % classes],
                     {box[0], box[1], box[2], box[3]},
                     best.const_data_ptr<float>()[i]});
  }
  return found;
}

}  // namespace recipes::detect
