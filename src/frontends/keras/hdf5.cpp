#include "frontends/keras/hdf5.h"

#include <hdf5.h>

#include <cstring>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"

namespace abreast::engine::keras {
namespace {

hid_t new_list(hid_t kind) {
  H5Eset_auto(H5E_DEFAULT, nullptr, nullptr);  // or every failure prints a stack of its own
  H5PLset_loading_state(0);
  return H5Pcreate(kind);
}

// The default driver would look for the real name behind /proc/self/fd, and these files have none.
hid_t file_access() {
  const hid_t access = new_list(H5P_FILE_ACCESS);
  H5Pset_fapl_stdio(access);
  H5Pset_file_locking(access, /*use_file_locking=*/false, /*ignore_when_disabled=*/true);
  return access;
}

// Adds to a space's selection the boxes that make up some elements of the sub-array at `start`,
// whose axes before `axis` are settled.
void select_boxes(hid_t space, const Shape& shape, size_t axis, const std::vector<hsize_t>& start,
                  Range elements) {
  if (elements.empty()) return;
  const int64_t inner = element_count(std::span(shape).subspan(axis + 1));
  const Range whole{divide_up(elements.begin, inner), elements.end / inner};
  if (whole.begin < whole.end) {
    std::vector<hsize_t> first = start;
    std::vector<hsize_t> counts(shape.begin(), shape.end());
    std::fill_n(counts.begin(), axis, 1);
    first[axis] += whole.begin;
    counts[axis] = whole.size();
    H5Sselect_hyperslab(space, H5S_SELECT_OR, first.data(), nullptr, counts.data(), nullptr);
  }
  for (const int64_t index : std::set{elements.begin / inner, (elements.end - 1) / inner}) {
    if (whole.contains(index)) continue;
    const Range part = intersection(elements, {index * inner, (index + 1) * inner});
    std::vector<hsize_t> inside = start;
    inside[axis] += index;
    select_boxes(space, shape, axis + 1, inside,
                 {part.begin - index * inner, part.end - index * inner});
  }
}

// Calls transfer(space in memory, space in the file).
template <typename Transfer>
bool with_selection(const Handle& array, const Selection& selection, Transfer transfer) {
  if (selection.shape.empty()) return transfer(H5S_ALL, H5S_ALL) >= 0;
  const Handle stored(H5Dget_space(array.get()));
  std::vector<hsize_t> start(selection.shape.size());
  start.back() = selection.first_column;
  H5Sselect_none(stored.get());
  select_boxes(stored.get(), selection.shape, 0, start, selection.elements);
  const hsize_t count = selection.elements.size();
  return transfer(Handle(H5Screate_simple(1, &count, nullptr)).get(), stored.get()) >= 0;
}

herr_t refuse_link(const char*, const char*, const char*, const char*, unsigned*, hid_t, void*) {
  return -1;
}

hid_t text_type(size_t size, H5T_cset_t characters) {
  const hid_t type = H5Tcopy(H5T_C_S1);
  H5Tset_size(type, size);
  H5Tset_cset(type, characters);
  return type;
}

void check_written(bool succeeded, const std::string& path) {
  if (!succeeded) throw bad_input("cannot write {} of the trained model: {}", path, errno_text());
}

}  // namespace

Handle::~Handle() {
  if (is_valid()) H5Idec_ref(id_);
}

Hdf5Reader::Hdf5Reader(int descriptor, std::string name)
    : name_(std::move(name)),
      access_(new_list(H5P_LINK_ACCESS)),
      file_(H5Fopen(descriptor_path(descriptor).c_str(), H5F_ACC_RDONLY,
                    Handle(file_access()).get())) {
  if (!file_.is_valid()) throw bad_input("{} is damaged: its weights are not valid HDF5", name_);
  H5Pset_elink_cb(access_.get(), refuse_link, nullptr);
  std::string outward;
  const auto look = [](hid_t, const char* path, const H5L_info_t* link, void* found) -> herr_t {
    if (link->type == H5L_TYPE_HARD || link->type == H5L_TYPE_SOFT) return 0;
    *static_cast<std::string*>(found) = path;
    return 1;
  };
  if (H5Lvisit(file_.get(), H5_INDEX_NAME, H5_ITER_NATIVE, look, &outward) > 0) {
    throw bad_input("{}: {} is an external link to another file, which is not allowed", name_,
                    outward);
  }
}

std::vector<std::string> Hdf5Reader::members(const std::string& group) const {
  std::vector<std::string> names;
  const auto add = [](hid_t, const char* name, const H5L_info_t*, void* list) -> herr_t {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  H5Literate_by_name(file_.get(), group.c_str(), H5_INDEX_NAME, H5_ITER_INC, nullptr, add, &names,
                     access_.get());
  return names;
}

bool Hdf5Reader::has_arrays(const std::string& group) const {
  const auto is_array = [](hid_t start, const char* path, const H5L_info_t*, void*) -> herr_t {
    return H5Iget_type(Handle(H5Oopen(start, path, H5P_DEFAULT)).get()) == H5I_DATASET ? 1 : 0;
  };
  return H5Lvisit_by_name(file_.get(), group.c_str(), H5_INDEX_NAME, H5_ITER_NATIVE, is_array,
                          nullptr, access_.get()) > 0;
}

std::optional<std::vector<std::string>> Hdf5Reader::attribute(const std::string& group,
                                                              const std::string& name) const {
  const Handle stored(
      H5Aopen_by_name(file_.get(), group.c_str(), name.c_str(), H5P_DEFAULT, access_.get()));
  if (!stored.is_valid()) return std::nullopt;
  const Handle space(H5Aget_space(stored.get()));
  const Handle type(H5Aget_type(stored.get()));
  const int64_t count = H5Sget_simple_extent_npoints(space.get());
  std::vector<std::string> texts;
  if (count == 0) return texts;  // NumPy gives an empty list the type of numbers
  const size_t size = H5Tget_size(type.get());
  const auto check = [&](bool succeeded) {
    if (!succeeded) throw bad_input("{} is damaged: its {} cannot be read as text", name_, name);
  };
  check(H5Tget_class(type.get()) == H5T_STRING && count > 0 && size > 0 &&
        std::cmp_less_equal(count, limits::kJsonBytes / size));
  if (H5Tis_variable_str(type.get()) > 0) {
    std::vector<char*> pointers(count);
    const Handle wanted(text_type(H5T_VARIABLE, H5Tget_cset(type.get())));
    check(H5Aread(stored.get(), wanted.get(), static_cast<void*>(pointers.data())) >= 0);
    for (char* text : pointers) {
      texts.emplace_back(text != nullptr ? text : "");
      H5free_memory(text);
    }
    return texts;
  }
  std::string letters(count * size, '\0');
  check(H5Aread(stored.get(), type.get(), letters.data()) >= 0);
  for (int64_t i = 0; i < count; ++i)
    texts.emplace_back(&letters[i * size], strnlen(&letters[i * size], size));
  return texts;
}

std::vector<std::string> Hdf5Reader::texts(const std::string& group,
                                           const std::string& name) const {
  std::vector<std::string> all = attribute(group, name).value_or(std::vector<std::string>());
  for (int piece = 0; const auto more = attribute(group, name + std::to_string(piece)); ++piece) {
    all.insert(all.end(), more->begin(), more->end());
  }
  return all;
}

int64_t Hdf5Reader::count(const std::string& group) const {
  H5G_info_t info{};
  if (H5Gget_info_by_name(file_.get(), group.c_str(), &info, access_.get()) < 0) return 0;
  return static_cast<int64_t>(info.nlinks);
}

std::optional<Shape> Hdf5Reader::shape(const std::string& path) const {
  const Handle array(H5Oopen(file_.get(), path.c_str(), access_.get()));
  if (H5Iget_type(array.get()) != H5I_DATASET) return std::nullopt;
  const Handle storage(H5Dget_create_plist(array.get()));
  if (H5Pget_external_count(storage.get()) != 0 || H5Pget_layout(storage.get()) == H5D_VIRTUAL) {
    throw bad_input("{}: {} is stored in another file, which is not allowed", name_, path);
  }
  const Handle space(H5Dget_space(array.get()));
  std::vector<hsize_t> sizes(std::max(0, H5Sget_simple_extent_ndims(space.get())));
  H5Sget_simple_extent_dims(space.get(), sizes.data(), nullptr);
  return Shape(sizes.begin(), sizes.end());
}

void Hdf5Reader::require(const std::string& path, const Shape& shape) const {
  const std::optional<Shape> found = this->shape(path);
  if (!found) throw bad_input("{} lacks the weights {}", name_, path);
  if (found == shape) return;
  throw bad_input("{}: the weights {} have the shape {}, but the model needs {}", name_, path,
                  format_shape(*found), format_shape(shape));
}

void Hdf5Reader::check_read(bool succeeded, const std::string& path) const {
  if (!succeeded)
    throw bad_input("{} is damaged: the weights {} cannot be read as numbers", name_, path);
}

void Hdf5Reader::read(const std::string& path, const Selection& selection, float* out) const {
  const Handle array(H5Oopen(file_.get(), path.c_str(), access_.get()));
  const auto transfer = [&](hid_t memory, hid_t stored) {
    return H5Dread(array.get(), H5T_NATIVE_FLOAT, memory, stored, H5P_DEFAULT, out);
  };
  check_read(with_selection(array, selection, transfer), path);
}

int64_t Hdf5Reader::read_integer(const std::string& path) const {
  require(path, {});
  const Handle array(H5Oopen(file_.get(), path.c_str(), access_.get()));
  int64_t value = 0;
  check_read(H5Dread(array.get(), H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, &value) >= 0,
             path);
  return value;
}

Hdf5Writer::Hdf5Writer(int descriptor)
    : links_(new_list(H5P_LINK_CREATE)),
      file_(H5Fcreate(descriptor_path(descriptor).c_str(), H5F_ACC_TRUNC, H5P_DEFAULT,
                      Handle(file_access()).get())) {
  check_written(file_.is_valid(), "the weights");
  H5Pset_create_intermediate_group(links_.get(), 1);
}

void Hdf5Writer::add_group(const std::string& path) {
  const Handle group(H5Gcreate(file_.get(), path.c_str(), links_.get(), H5P_DEFAULT, H5P_DEFAULT));
  check_written(group.is_valid(), path);
}

Handle Hdf5Writer::create(int64_t type, const std::string& path, const Shape& shape) {
  const std::vector<hsize_t> sizes(shape.begin(), shape.end());
  const Handle space(H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr));
  const Handle storage(new_list(H5P_DATASET_CREATE));
  H5Pset_obj_track_times(storage.get(), false);  // so that equal weights give equal bytes
  return Handle(H5Dcreate(file_.get(), path.c_str(), type, space.get(), links_.get(), storage.get(),
                          H5P_DEFAULT));
}

void Hdf5Writer::add_number(const std::string& path, int64_t value) {
  const Handle array = create(H5T_NATIVE_INT64, path, {});
  check_written(H5Dwrite(array.get(), H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, &value) >= 0,
                path);
}

void Hdf5Writer::add_number(const std::string& path, float value) {
  const Handle array = create(H5T_NATIVE_FLOAT, path, {});
  check_written(H5Dwrite(array.get(), H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, &value) >= 0,
                path);
}

void Hdf5Writer::add_attribute(const std::string& group, const std::string& name,
                               const Handle& space, const std::vector<std::string>& texts) {
  std::vector<const char*> pointers(texts.size());
  std::ranges::transform(texts, pointers.begin(), &std::string::c_str);
  const Handle type(text_type(H5T_VARIABLE, H5T_CSET_UTF8));
  const Handle attribute(H5Acreate_by_name(file_.get(), group.c_str(), name.c_str(), type.get(),
                                           space.get(), H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
  check_written(H5Awrite(attribute.get(), type.get(), static_cast<void*>(pointers.data())) >= 0,
                name);
}

void Hdf5Writer::add_text(const std::string& group, const std::string& name,
                          const std::string& text) {
  add_attribute(group, name, Handle(H5Screate(H5S_SCALAR)), {text});
}

// An attribute holds 64 KiB, and each text takes 16 bytes of that.
void Hdf5Writer::add_texts(const std::string& group, const std::string& name,
                           const std::vector<std::string>& texts) {
  const int64_t pieces = divide_up(std::ssize(texts), 4000);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const Range own = even_part(std::ssize(texts), pieces, piece);
    const hsize_t count = own.size();
    add_attribute(group, pieces == 1 ? name : name + std::to_string(piece),
                  Handle(H5Screate_simple(1, &count, nullptr)),
                  {texts.begin() + own.begin, texts.begin() + own.end});
  }
}

void Hdf5Writer::add_array(const std::string& path, const Shape& shape) {
  check_written(create(H5T_NATIVE_FLOAT, path, shape).is_valid(), path);
}

void Hdf5Writer::write(const std::string& path, const Selection& selection, const float* values) {
  const Handle array(H5Oopen(file_.get(), path.c_str(), H5P_DEFAULT));
  const auto transfer = [&](hid_t memory, hid_t stored) {
    return H5Dwrite(array.get(), H5T_NATIVE_FLOAT, memory, stored, H5P_DEFAULT, values);
  };
  // The flush is where a full disk shows; closing the array would hide it.
  check_written(with_selection(array, selection, transfer) && H5Dflush(array.get()) >= 0, path);
}

void Hdf5Writer::finish() const {
  check_written(H5Fflush(file_.get(), H5F_SCOPE_GLOBAL) >= 0, "the weights");
}

}  // namespace abreast::engine::keras
