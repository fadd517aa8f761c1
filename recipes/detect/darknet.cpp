#include "detect/darknet.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

namespace recipes::detect {
namespace {

using enum Section::Kind;

struct Header {
  int32_t major = 0;
  int32_t minor = 2;
  int32_t revision = 0;
  // Files before version 0.2 have only the first of these two words.
  std::array<int32_t, 2> images_seen{};
};

// Returns the offset of each section's weights in floats, followed by the total number of floats.
std::vector<int64_t> offsets_of(const std::vector<Section>& sections) {
  std::vector<int64_t> offsets{0};
  for (size_t i = 0; i < sections.size(); ++i) {
    offsets.push_back(offsets.back());
    for (const WeightSpec& spec : weights_of(sections, i))
      offsets.back() += c10::multiply_integers(spec.shape);
  }
  return offsets;
}

std::optional<std::vector<Section>> sections_with(int64_t floats, const std::string& preset) {
  std::vector<Section> sections = sections_of(preset, 0);
  const std::vector<int64_t> offsets = offsets_of(sections);
  const int64_t each_class = offsets_of(sections_of(preset, 1)).back() - offsets.back();
  if (const int64_t more = floats - offsets.back(); more > 0 && more % each_class == 0)
    return sections_of(preset, more / each_class);
  const auto count = std::ranges::find(offsets, floats) - offsets.begin();
  if (count == 0 || count > std::ranges::find(sections, head, &Section::kind) - sections.begin())
    return std::nullopt;
  sections.resize(count);
  return sections;
}

std::string text_of(const Section& section, const ModelConfig& config, int64_t scale) {
  const int64_t anchor = config.first_anchor_of(scale);
  switch (section.kind) {
    case convolution:
    case head:
      return fmt::format(
          "[convolutional]\n{}filters={}\nsize={}\nstride={}\npad=1\nactivation={}\n",
          section.kind == head ? "" : "batch_normalize=1\n", section.channels, section.size,
          section.stride, section.kind == head ? "linear" : "leaky");
    case shortcut:
      return "[shortcut]\nfrom=-3\nactivation=linear\n";
    case route:
      return fmt::format("[route]\nlayers={}\n", fmt::join(section.from, ","));
    case pool:
      return fmt::format("[maxpool]\nsize={}\nstride={}\n", section.size, section.stride);
    case upsample:
      return fmt::format("[upsample]\nstride={}\n", section.stride);
    case yolo:
      break;
  }
  return fmt::format("[yolo]\nmask={},{},{}\nanchors={}\nclasses={}\nnum={}\n", anchor, anchor + 1,
                     anchor + 2, anchors_text(config.anchors), config.classes.size(),
                     config.anchors.size());
}

}  // namespace

Arrays read_darknet(const Path& path, const std::string& preset) {
  const std::string bytes = read_file(path);
  Header header;
  bytes.copy(reinterpret_cast<char*>(&header), sizeof header);
  const size_t start =
      header.major > 0 || header.minor >= 2 ? sizeof header : sizeof header - sizeof(int32_t);
  std::string_view rest = std::string_view(bytes).substr(std::min(start, bytes.size()));
  const auto floats = static_cast<int64_t>(rest.size() / sizeof(float));
  const auto sections =
      rest.size() % sizeof(float) == 0 ? sections_with(floats, preset) : std::nullopt;
  if (!sections) {
    throw BadInput(
        fmt::format(
            "the {} weights of {} are not those of the {} network, for any number of classes",
            floats, path.string(), preset),
        "check --preset, and that the file is whole");
  }
  Arrays arrays;
  for (size_t i = 0; i < sections->size(); ++i) {
    for (const auto& [name, shape] : weights_of(*sections, i)) {
      const bool is_kernel = shape.size() == 4;
      const at::Tensor array =
          is_kernel ? at::empty({shape[3], shape[2], shape[0], shape[1]}) : at::empty(shape);
      rest.remove_prefix(rest.copy(static_cast<char*>(array.data_ptr()), array.nbytes()));
      arrays[name] = is_kernel ? array.permute({2, 3, 1, 0}) : array;
    }
  }
  return arrays;
}

void write_darknet(const Path& prefix, const ModelConfig& config, const Arrays& arrays) {
  const std::vector<Section> sections = sections_of(config.preset, std::ssize(config.classes));
  const Header header;
  std::string weights(reinterpret_cast<const char*>(&header), sizeof header);
  std::string text =
      fmt::format("[net]\nbatch=1\nsubdivisions=1\nwidth={}\nheight={}\nchannels=3\nletter_box=1\n",
                  config.size.width, config.size.height);
  int64_t scale = 0;
  for (size_t i = 0; i < sections.size(); ++i) {
    text += "\n" + text_of(sections[i], config, scale);
    if (sections[i].kind == yolo) ++scale;
    for (const WeightSpec& spec : weights_of(sections, i)) {
      const at::Tensor& array = arrays.at(spec.name);
      const at::Tensor stored =
          (array.dim() == 4 ? array.permute({3, 2, 0, 1}) : array).contiguous();
      weights.append(static_cast<const char*>(stored.const_data_ptr()), stored.nbytes());
    }
  }
  write_file(Path(prefix) += ".weights", weights);
  write_file(Path(prefix) += ".cfg", text);
  write_file(Path(prefix) += ".names", fmt::format("{}\n", fmt::join(config.classes, "\n")));
}

}  // namespace recipes::detect
