#include "detect/network.h"

#include <charconv>
#include <set>

#include "common/saved_model.h"

namespace recipes::detect {
namespace {

using abreast::Value;
using enum Section::Kind;

class SectionBuilder {
 public:
  explicit SectionBuilder(int64_t classes)
      : head_channels_(kAnchorsPerScale * (kBoxValues + classes)) {}

  std::vector<Section> full() && {
    convolve(32, 3);
    std::vector<int64_t> stages;
    for (int64_t channels = 32; const int blocks : {1, 2, 8, 8, 4}) {
      convolve(channels *= 2, 3, 2);
      for (int block = 0; block < blocks; ++block) {
        convolve(channels / 2, 1);
        convolve(channels, 3);
        add({.kind = shortcut, .from = {last() - 2}});
      }
      stages.push_back(last());
    }
    is_backbone_ = false;
    for (int scale = 0; scale < 3; ++scale) {
      const int64_t channels = 512 >> scale;
      if (scale > 0) refine(channels, stages[4 - scale]);
      for (int pair = 0; pair < 3; ++pair) {
        convolve(channels, 1);
        convolve(2 * channels, 3);
      }
      detect();
    }
    return std::move(sections_);
  }

  std::vector<Section> tiny() && {
    for (int64_t channels = 16; channels <= 512; channels *= 2) {
      convolve(channels, 3);
      add({.kind = pool, .size = 2, .stride = channels < 512 ? 2 : 1});
    }
    convolve(1024, 3);
    is_backbone_ = false;
    convolve(256, 1);
    convolve(512, 3);
    detect();
    refine(128, /*earlier=*/8);
    convolve(256, 3);
    detect();
    return std::move(sections_);
  }

 private:
  int64_t last() const { return std::ssize(sections_) - 1; }

  void add(Section section) {
    section.inputs = sections_.empty() ? 3 : sections_.back().channels;
    section.is_backbone = is_backbone_;
    if (section.kind == route) {
      for (const int64_t source : section.from) section.channels += sections_[source].channels;
    }
    if (section.channels == 0) section.channels = section.inputs;
    sections_.push_back(std::move(section));
  }

  void convolve(int64_t channels, int64_t size, int64_t stride = 1) {
    add({.kind = convolution, .channels = channels, .size = size, .stride = stride});
  }

  void detect() {
    add({.kind = head, .channels = head_channels_});
    add({.kind = yolo});
  }

  // Upsamples the features from before the last head, and concatenates them with those of an
  // earlier, higher-resolution stage of the backbone.
  void refine(int64_t channels, int64_t earlier) {
    add({.kind = route, .from = {last() - 3}});
    convolve(channels, 1);
    add({.kind = upsample, .stride = 2});
    add({.kind = route, .from = {last(), earlier}});
  }

  int64_t head_channels_;
  bool is_backbone_ = true;
  std::vector<Section> sections_;
};

Value add_convolution(abreast::Model& model, const Section& section, size_t index, bool trainable,
                      Value x) {
  const auto named = [&](const char* word) { return fmt::format("{}{}", word, index); };
  // With a stride of 2, Darknet pads the top and left, but Keras' "same" pads the bottom and right.
  if (section.stride > 1)
    x = model.layer("ZeroPadding2D", {{"name", named("pad")}, {"padding", {1, 0, 1, 0}}}, x);
  x = model.layer("Conv2D",
                  {{"name", named("conv")},
                   {"filters", section.channels},
                   {"kernel_size", section.size},
                   {"strides", section.stride},
                   {"padding", section.stride > 1 ? "valid" : "same"},
                   {"use_bias", section.kind == head},
                   {"trainable", trainable}},
                  x);
  if (section.kind == head) return x;
  x = model.layer("BatchNormalization",
                  {{"name", named("norm")},
                   {"momentum", 0.9},
                   {"epsilon", kNormEpsilon},
                   {"trainable", trainable}},
                  x);
  return model.layer("LeakyReLU", {{"name", named("leaky")}, {"negative_slope", 0.1}}, x);
}

}  // namespace

void ModelConfig::check() const {
  if (preset != "full" && preset != "tiny") throw bad_input("there is no preset {:?}", preset);
  parse_size(fmt::format("{}x{}", size.width, size.height));
  if (classes.empty()) throw bad_input("there are no classes");
  if (std::ssize(anchors) != scales() * kAnchorsPerScale)
    throw bad_input("the {} network takes {} anchors, not {}", preset, scales() * kAnchorsPerScale,
                    anchors.size());
}

Size parse_size(const std::string& text) {
  const auto side = [&](std::string_view digits) {
    int64_t pixels = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), pixels).ptr;
    if (end == digits.end() && pixels > 0 && pixels <= 8192 && pixels % 32 == 0) return pixels;
    throw bad_input("--size: expected multiples of 32 up to 8192, such as 416 or 640x480, not {:?}",
                    text);
  };
  const size_t cross = text.find('x');
  return {side(text.substr(0, cross)), side(text.substr(cross + 1))};
}

std::vector<Section> sections_of(const std::string& preset, int64_t classes) {
  return preset == "tiny" ? SectionBuilder(classes).tiny() : SectionBuilder(classes).full();
}

std::vector<WeightSpec> weights_of(const std::vector<Section>& sections, size_t index) {
  const Section& section = sections[index];
  std::vector<WeightSpec> specs;
  if (section.kind == head)
    specs.push_back({fmt::format("conv{}/bias", index), {section.channels}});
  if (section.kind == convolution) {
    for (const char* name : {"beta", "gamma", "moving_mean", "moving_variance"})
      specs.push_back({fmt::format("norm{}/{}", index, name), {section.channels}});
  }
  if (section.has_weights())
    specs.push_back({fmt::format("conv{}/kernel", index),
                     {section.size, section.size, section.inputs, section.channels}});
  return specs;
}

abreast::Model build_network(const ModelConfig& config, bool freezes_backbone) {
  abreast::Model model(config.preset == "tiny" ? "yolov3-tiny" : "yolov3");
  store_config(model, kProgram, config);
  Value x = model.input({config.size.height, config.size.width, 3});
  std::vector<Value> outputs;
  for (const Section& section : sections_of(config.preset, std::ssize(config.classes))) {
    const auto add = [&](const char* kind, const char* word, abreast::Arguments settings,
                         const std::vector<Value>& inputs) {
      settings.emplace_back("name", fmt::format("{}{}", word, outputs.size()));
      x = model.layer(kind, settings, inputs);
    };
    switch (section.kind) {
      case convolution:
      case head:
        x = add_convolution(model, section, outputs.size(),
                            !(freezes_backbone && section.is_backbone), x);
        break;
      case shortcut:
        add("Add", "add", {}, {x, outputs[section.from[0]]});
        break;
      case route:
        x = outputs[section.from[0]];
        if (section.from.size() > 1) add("Concatenate", "join", {}, {x, outputs[section.from[1]]});
        break;
      case pool:
        add("MaxPooling2D", "pool",
            {{"pool_size", section.size}, {"strides", section.stride}, {"padding", "same"}}, {x});
        break;
      case upsample:
        add("UpSampling2D", "up", {{"size", section.stride}}, {x});
        break;
      case yolo:
        model.output(x);
    }
    outputs.push_back(x);
  }
  return model;
}

}  // namespace recipes::detect
