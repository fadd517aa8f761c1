#include "core/job/model_file.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <array>
#include <ctime>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/text.h"
#include "base/zip.h"
#include "core/graph/settings.h"

namespace abreast::engine {
namespace {

constexpr const char* kMetadata = "metadata.json";
constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.weights.h5";

// JSON from Keras 3 has no version in it, and JSON from Keras 2 has.
std::string checked_version(const Json& holder, const std::string& name) {
  std::string version = text_field(holder, "keras_version");
  if (version.empty()) return "3.0.0";
  if (version.starts_with("2.") || version.starts_with("3.")) return version;
  throw bad_input("{} was saved by Keras {}, and only Keras 2 and 3 are supported", name, version);
}

OpenModelFile read_members(const std::string& name,
                           const std::function<Descriptor(const char*)>& open) {
  const auto json = [&](const char* member) {
    return parse_json(Mapping(open(member).get()).bytes(), fmt::format("{} in {}", member, name));
  };
  // A member at a time: if a nested initialiser throws, GCC 12 destroys what came before it twice.
  OpenModelFile archive{.source = {.name = name}};
  archive.source.config = to_line(json(kConfig));
  archive.source.version = checked_version(json(kMetadata), name);
  archive.weights = open(kWeights);
  archive.source.weights = archive.weights.get();
  return archive;
}

OpenModelFile read_zip(int descriptor, const std::string& name) {
  const ZipReader zip(descriptor, name);
  return read_members(name, [&](const std::string& member) {
    if (!zip.contains(member))
      throw bad_input("{} is not a Keras model: it has no {}", name, member);
    return zip.extract(member, member == kWeights ? limits::unpacked_weights(file_size(descriptor))
                                                  : limits::kJsonBytes);
  });
}

Descriptor in_memory(std::string_view text) {
  Descriptor file = anonymous_file("abreast-member");
  write_at(file.get(), 0, text, "a model's description");
  return file;
}

}  // namespace

OpenModelFile open_model_file(const Path& path) {
  const std::string name = path;
  std::error_code absent;
  if (exists(path / kConfig, absent)) {
    return read_members(name, [&](const char* member) { return open_input(path / member); });
  }
  if (exists(path / "saved_model.pb", absent)) {
    throw bad_input("{} is a TensorFlow SavedModel, which is not supported", name)
        .with_hint("load it in tf-keras, and save it with model.save('model.h5')");
  }
  Descriptor file = open_input(path);
  const Mapping mapping(file.get());
  const std::string_view bytes = mapping.bytes();
  if (bytes.empty()) throw bad_input("{} is empty", name);
  if (is_zip(bytes)) return read_zip(file.get(), name);
  OpenModelFile archive{.source = {.name = name}};
  if (bytes.starts_with("\x89HDF")) {
    archive.source.weights = file.get();
    archive.weights = std::move(file);
    return archive;
  }
  if (!trim(decode_text(bytes.substr(0, 4096))).starts_with('{')) {
    throw bad_input("{} is neither a .keras file, nor HDF5, nor the JSON of model.to_json()", name);
  }
  const Json config = parse_json(bytes, name);
  archive.source.config = to_line(config);
  archive.source.version = checked_version(config, name);
  return archive;
}

void write_model_file(const ModelFile& model, SaveFormat format, int descriptor,
                      const std::function<void()>& tick) {
  if (format != SaveFormat::keras) {
    int64_t offset = 0;
    const auto read = [&](char* to, size_t most) {
      const int64_t size = pread(model.weights, to, most, offset);
      offset += size;
      tick();
      return size;
    };
    if (!copy_to_file(read, descriptor, model.name))
      throw bad_input("cannot write {}: {}", model.name, errno_text());
    return;
  }
  const std::string date = fmt::format("{:%Y-%m-%d@%H:%M:%S}", fmt::gmtime(std::time(nullptr)));
  const Descriptor metadata =
      in_memory(to_line({{"keras_version", model.version}, {"date_saved", date}}));
  const Descriptor config = in_memory(model.config);
  const std::array<ZipMember, 3> members{
      {{kMetadata, metadata.get()}, {kConfig, config.get()}, {kWeights, model.weights}}};
  write_zip(descriptor, members, model.name, tick);
}

}  // namespace abreast::engine
