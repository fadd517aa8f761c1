#pragma once

#include <abreast/model.h>

#include "program/sequences.h"
#include "worker/own_code.h"

namespace abreast {

struct Model::Parts {
  OwnModel model;
  std::string device;  // of the innermost scope
  std::map<ValueId, bool> gives_logits;
  SequenceBuilder sequences;

  // A module's tensor, and its first values, which are kept outside any memory limit.
  struct Held {
    at::Tensor tensor;
    at::Tensor first;
  };
  std::map<ParameterId, Held> held;

  // Throws if it has no output.
  OwnModel finished() const;
};

}  // namespace abreast
