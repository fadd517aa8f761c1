#pragma once

// Files in the safetensors format. Only the header is
// handled here: whoever holds the numbers reads and writes them in place, a piece at a time.

#include <map>
#include <string>
#include <vector>

#include "base/shape.h"

namespace abreast::engine {

class TensorFile {
 public:
  struct Tensor {
    std::string name;
    Shape shape;
    bool is_bytes = false;
    // If it is not float32, it is read and written as bytes, which are elements of this type and
    // size.
    std::pair<std::string, int64_t> element{"U8", 1};

    std::string type() const { return is_bytes ? element.first : "F32"; }
    int64_t element_bytes() const { return is_bytes ? element.second : int64_t{sizeof(float)}; }
  };

  using Notes = std::map<std::string, std::string>;  // the format's metadata

  // Writes the header for these into an empty file, and gives it its whole size. `name` is for
  // errors.
  static TensorFile create(int descriptor, std::string name, const std::vector<Tensor>& tensors,
                           const Notes& notes = {});
  static TensorFile open(int descriptor, std::string name);

  // Both take the index of the first element, in row-major order, and throw unless the file has a
  // tensor of that name and shape.
  void write(const Tensor& tensor, int64_t first, std::span<const float> values) const;
  void read(const Tensor& tensor, int64_t first, std::span<float> values) const;

  // Those of float32 and of plain bytes, in the order in which they lie.
  std::vector<Tensor> tensors() const;
  const Notes& notes() const { return notes_; }
  bool contains(const Tensor& tensor) const;
  int64_t offset_of(const Tensor& tensor, int64_t element) const;

  void write_bytes(const Tensor& tensor, int64_t first, std::string_view bytes) const;
  void read_bytes(const Tensor& tensor, int64_t first, std::span<char> bytes) const;
  // Empty if there are none of that name.
  std::string read_bytes(const std::string& name) const;

 private:
  struct Place {
    Shape shape;
    std::string type;
    int64_t offset = 0;  // from the end of the header
  };

  TensorFile(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}

  int descriptor_;
  std::string name_;
  int64_t header_bytes_ = 0;
  std::map<std::string, Place> places_;
  Notes notes_;
};

}  // namespace abreast::engine
