#pragma once

#include <abreast/trainer.h>

#include "detect/network.h"
#include "detect/preprocessing.h"

namespace recipes::detect {

// What the network's outputs mean. Each anchor of each cell of each scale is a slot for one box.
class YoloHead {
 public:
  explicit YoloHead(ModelConfig config);

  // A scene's labels for loss().
  abreast::Tensors labels_for(const ImageRecord& record, const ImageTransform& transform) const;
  // A row for each sample.
  at::Tensor loss(const abreast::Tensors& outputs, const abreast::Tensors& labels) const;
  // Of one sample, on the canvas, and with their overlaps.
  std::vector<Detection> detections(const abreast::Tensors& outputs, double min_score) const;

 private:
  int64_t match_prior(const Box& box) const;
  at::Tensor flatten_priors(const abreast::Tensors& outputs) const;
  at::Tensor boxes_of(const at::Tensor& values) const;

  ModelConfig config_;
  at::Tensor
      priors_;  // (slots, 5): the cell's left, top and size, and the anchor's width and height
};

}  // namespace recipes::detect
