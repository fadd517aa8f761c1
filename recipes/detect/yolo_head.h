#pragma once

#include <abreast/trainer.h>

#include "detect/network.h"
#include "detect/preprocessing.h"

namespace recipes::detect {

// Encodes targets for the network's outputs, computes the loss, and decodes detections. Each anchor
// in each grid cell of each scale is a prior, and predicts one box.
class YoloHead {
 public:
  explicit YoloHead(ModelConfig config);

  // Returns the label tensors that loss() needs for one image.
  abreast::Tensors labels_for(const ImageRecord& record, const ImageTransform& transform) const;
  // Returns one loss value for each sample.
  at::Tensor loss(const abreast::Tensors& outputs, const abreast::Tensors& labels) const;
  // Returns one sample's detections in the coordinates of the network's input, before non-maximum
  // suppression.
  std::vector<Detection> detections(const abreast::Tensors& outputs, double min_score) const;

 private:
  int64_t match_prior(const Box& box) const;
  at::Tensor flatten_priors(const abreast::Tensors& outputs) const;
  at::Tensor boxes_of(const at::Tensor& values) const;

  ModelConfig config_;
  // Each prior has a row of five values: its cell's left, top and size, and its anchor's width and
  // height.
  at::Tensor priors_;
};

}  // namespace recipes::detect
