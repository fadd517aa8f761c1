#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/shape.h"

namespace abreast::engine {

struct ElementType {
  char kind = 'f';  // as in NumPy: f(loat), i(nteger), u(nsigned) or b(oolean)
  int size = 4;
  bool big_endian = false;

  bool is_supported() const;
  std::string name() const;  // as NumPy spells it
};

// Where an array lies in an open file. A worker that inherits the descriptor can map it.
struct ArraySource {
  std::string name;  // as the user gave it
  int descriptor = -1;
  int64_t offset = 0;
  ElementType type;
  Shape shape;  // samples first
  bool column_major = false;
  std::optional<int64_t> channel;  // the one index of the last axis that is read

  int64_t samples() const { return shape.front(); }
  Shape sample_shape() const { return {shape.begin() + 1, shape.end() - (channel ? 1 : 0)}; }
};

// A mapped array of any element type, read a sample at a time as float, double or int64_t.
class Array {
 public:
  explicit Array(ArraySource source);

  const ArraySource& source() const { return source_; }
  int64_t sample_size() const { return sample_size_; }
  template <typename Number>
  void read(int64_t sample, Number* out) const;

 private:
  ArraySource source_;
  Mapping mapping_;
  int64_t sample_size_;
  size_t type_index_;
  int64_t sample_stride_;
  std::vector<int64_t>
      scattered_;  // each element's distance from the first, unless they are in a row
};

// Arrays that follow each other as one input, or one set of labels.
struct SeriesSource {
  std::string key;   // the model's name for what it feeds, if the user gave that
  std::string name;  // as the user gave it
  std::vector<ArraySource> parts;
  bool is_flat = false;  // a table's rows, which take the model's shape

  // Of labels.
  bool may_name_classes = false;
  std::vector<std::string> texts;  // that the values are indices of, if any
  bool has_ordered_texts = false;  // as the user listed them
  std::string first_text;          // the error to give, if they should have been numbers

  int64_t samples() const;
  Shape sample_shape() const { return parts.front().sample_shape(); }
  // Throws unless their samples are alike.
  void check_parts() const;
};

class Series {
 public:
  explicit Series(SeriesSource source);

  const SeriesSource& source() const { return source_; }
  int64_t sample_size() const { return arrays_.front().sample_size(); }
  template <typename Number>
  void read(int64_t sample, Number* out) const;

 private:
  SeriesSource source_;
  std::vector<Array> arrays_;
  std::vector<int64_t> starts_;
};

// Some of a series' samples.
using Samples = std::vector<Range>;
int64_t count_of(const Samples& samples);

}  // namespace abreast::engine
