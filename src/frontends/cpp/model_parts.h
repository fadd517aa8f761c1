#pragma once

#include <abreast/model.h>

#include "frontends/common/user_model.h"
#include "frontends/cpp/sequences.h"

namespace abreast {

struct Model::Parts {
  engine::UserModel model;
  std::string device;  // of the innermost scope
  std::map<engine::ValueId, bool> gives_logits;
  engine::SequenceBuilder sequences;

  // A module's tensor, and its first values, which are kept outside any memory limit.
  struct Held {
    at::Tensor tensor;
    at::Tensor first;
  };
  std::map<engine::ParameterId, Held> held;

  // Throws if it has no output.
  engine::UserModel finished() const;
};

}  // namespace abreast
