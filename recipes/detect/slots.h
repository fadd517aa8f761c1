#pragma once

#include <abreast/trainer.h>

#include "detect/framing.h"
#include "detect/network.h"

namespace recipes::detect {

// What the network's outputs mean. Each anchor of each cell of each scale is a slot for one box.
class Slots {
 public:
  explicit Slots(Design design);

  // A scene's labels for loss().
  abreast::Tensors labels_for(const Scene& scene, const Framing& framing) const;
  // A row for each sample.
  at::Tensor loss(const abreast::Tensors& outputs, const abreast::Tensors& labels) const;
  // Of one sample, on the canvas, and with their overlaps.
  std::vector<Detection> detections(const abreast::Tensors& outputs, double least_score) const;

 private:
  int64_t slot_for(const Box& box) const;
  at::Tensor by_slot(const abreast::Tensors& outputs) const;
  at::Tensor boxes_of(const at::Tensor& values) const;

  Design design_;
  at::Tensor
      priors_;  // (slots, 5): the cell's left, top and size, and the anchor's width and height
};

}  // namespace recipes::detect
