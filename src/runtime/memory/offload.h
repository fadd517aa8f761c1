#pragma once

#include <ATen/core/Tensor.h>

#include "base/file.h"
#include "base/shape.h"

namespace abreast::engine {

// Tensors in a temporary file, where they take none of the memory that the plan has counted on.
// They stay in the page cache for as long as the host has room.
class OffloadFile {
 public:
  struct Handle {
    int64_t offset = 0;
    Shape shape;
    at::TensorOptions options;
  };

  Handle write(const at::Tensor& tensor);
  at::Tensor read(const Handle& handle) const;
  // The file's space is used again, so earlier handles become invalid.
  void clear() { end_ = 0; }

 private:
  Descriptor file_ = temporary_file();
  int64_t end_ = 0;
};

}  // namespace abreast::engine
