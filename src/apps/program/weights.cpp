#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <abreast/weights.h>

#include "base/text.h"
#include "core/checkpoint/safetensors.h"
#include "frontends/keras/layouts.h"

namespace abreast {

using namespace engine;

namespace {

Weights read_tensors(const Descriptor& descriptor, const std::string& path) {
  const TensorFile file = TensorFile::open(descriptor.get(), path);
  const auto mapping = std::make_shared<Mapping>(descriptor.get(), Mapping::Access::copy);
  Weights weights{.notes = file.notes()};
  for (const TensorFile::Tensor& tensor : file.tensors()) {
    if (tensor.is_bytes) continue;
    if (file.offset_of(tensor, element_count(tensor.shape)) > std::ssize(mapping->bytes()))
      throw bad_input("{} is cut short, in {}", path, tensor.name);
    weights.arrays[tensor.name] = at::from_blob(mapping->data() + file.offset_of(tensor, 0),
                                                tensor.shape, [mapping](void*) {});
  }
  return weights;
}

class KerasReader {
 public:
  explicit KerasReader(const ModelFile& source) : archive_(source) {}

  Weights read() && {
    if (!archive_.weights) throw bad_input("{} holds no weights", archive_.name);
    if (!archive_.legacy_root) add_group("layers", "");
    // In a nested model, a layer shows only in the names of its weights.
    for (const auto& [outer, paths] :
         archive_.legacy_root ? keras::legacy_layers(archive_) : Layers()) {
      for (const std::string& path : paths) add(Path(path).parent_path().filename(), path);
    }
    return std::move(weights_);
  }

 private:
  using Layers = std::vector<std::pair<std::string, std::vector<std::string>>>;

  void add_group(const std::string& group, std::string layer) {
    const keras::Hdf5Reader& file = *archive_.weights;
    if (group.size() > 1000)
      throw bad_input("the groups of {} go round in a circle", archive_.name);
    const std::string own = group + "/vars";
    for (const std::string& name : file.texts(own, "name")) layer = name;
    for (int64_t i = 0; i < file.count(own); ++i) add(layer, fmt::format("{}/{}", own, i));
    for (const std::string& member : file.members(group)) {
      if (member != "vars")
        add_group(fmt::format("{}/{}", group, member), group.ends_with("layers") ? member : layer);
    }
  }

  void add(const std::string& layer, const std::string& path) {
    const std::optional<Shape> shape = archive_.weights->shape(path);
    if (!shape) throw bad_input("{} has no array {}", archive_.name, path);
    const at::Tensor array = weights_.arrays[fmt::format("{}/{}", layer, counts_[layer]++)] =
        at::empty(*shape);
    archive_.weights->read(path, {*shape, 0, {0, array.numel()}}, array.data_ptr<float>());
  }

  keras::Archive archive_;
  std::map<std::string, int> counts_;
  Weights weights_;
};

}  // namespace

Weights read_weights(const std::string& path) try {
  if (std::error_code absent; !is_directory(Path(path), absent)) {
    constexpr size_t kHeaderBegins = 8;
    const Descriptor file = open_input(path);
    const Mapping mapping(file.get());
    const std::string_view bytes = mapping.bytes();
    if (bytes.size() > kHeaderBegins && bytes[kHeaderBegins - 1] == 0 &&
        bytes[kHeaderBegins] == '{')
      return read_tensors(file, path);
  }
  const OpenModelFile archive = open_model_file(path);
  return KerasReader(archive.source).read();
} catch (const Error& error) {
  throw BadInput(error.what(), error.hint());
}

}  // namespace abreast
