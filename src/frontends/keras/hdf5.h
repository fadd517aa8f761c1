#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/shape.h"

namespace abreast::engine::keras {

// Owns one of the HDF5 library's handles.
class Handle {
 public:
  explicit Handle(int64_t id) : id_(id) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  int64_t get() const { return id_; }
  bool is_valid() const { return id_ >= 0; }

 private:
  int64_t id_;
};

// Some of a stored array: a run of the elements, in row-major order, of the array of this shape
// that begins at one of its columns.
struct Selection {
  Shape shape;
  int64_t first_column = 0;
  Range elements;
};

// Reads arrays from an HDF5 file, straight to where they go. It refuses a file that refers to
// another, and loads no plug-in.
class Hdf5Reader {
 public:
  // `name` is for errors.
  Hdf5Reader(int descriptor, std::string name);

  // How many members a group has; 0 if there is no such group.
  int64_t count(const std::string& group) const;
  std::vector<std::string> members(const std::string& group) const;
  bool has_arrays(const std::string& group) const;
  // An attribute's text, or list of them; empty if it is absent. Keras cuts long lists into NAME0,
  // NAME1 and so on.
  std::vector<std::string> texts(const std::string& group, const std::string& name) const;
  // Nothing if there is no such array.
  std::optional<Shape> shape(const std::string& path) const;
  // Throws unless there is such an array, of this shape.
  void require(const std::string& path, const Shape& shape) const;
  void read(const std::string& path, const Selection& selection, float* out) const;
  int64_t read_integer(const std::string& path) const;

 private:
  std::optional<std::vector<std::string>> attribute(const std::string& group,
                                                    const std::string& name) const;
  void check_read(bool succeeded, const std::string& path) const;

  std::string name_;
  Handle access_;
  Handle file_;
};

// Writes an HDF5 file over whatever the descriptor held. Groups are made as paths need them.
class Hdf5Writer {
 public:
  explicit Hdf5Writer(int descriptor);

  void add_group(const std::string& path);
  void add_number(const std::string& path, int64_t value);
  void add_number(const std::string& path, float value);
  void add_text(const std::string& group, const std::string& name, const std::string& text);
  void add_texts(const std::string& group, const std::string& name,
                 const std::vector<std::string>& texts);
  void add_array(const std::string& path, const Shape& shape);
  void write(const std::string& path, const Selection& selection, const float* values);
  void finish() const;

 private:
  void add_attribute(const std::string& group, const std::string& name, const Handle& space,
                     const std::vector<std::string>& texts);
  Handle create(int64_t type, const std::string& path, const Shape& shape);

  Handle links_;
  Handle file_;
};

}  // namespace abreast::engine::keras
