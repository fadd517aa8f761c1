#pragma once

#include <abreast/model.h>

#include "detect/anchors.h"

namespace recipes::detect {

constexpr const char* kProgram = "abreast-detect";
constexpr int64_t kAnchorsPerScale = 3;
// Each predicted box has five values: x, y, width, height and objectness.
constexpr int64_t kBoxValues = 5;
// This is the epsilon of Darknet's batch normalisation.
constexpr double kNormEpsilon = 1e-6;

// Describes the model, and is saved with its weights.
struct ModelConfig {
  std::string preset = "full";
  Size size;
  std::vector<std::string> classes;
  std::vector<BoxSize> anchors;

  int64_t scales() const { return preset == "tiny" ? 2 : 3; }
  // The coarsest scale is the first output, and uses the last anchors, which are the largest.
  static int64_t stride_of(int64_t scale) { return 32 >> scale; }
  int64_t first_anchor_of(int64_t scale) const { return (scales() - 1 - scale) * kAnchorsPerScale; }
  void check() const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelConfig, preset, size, classes, anchors)

// Parses a size such as "416" or "640x480".
Size parse_size(const std::string& text);

// Describes one section of a Darknet .cfg file. Its input is the previous section's output, unless
// it is a route.
struct Section {
  enum class Kind : uint8_t { convolution, head, shortcut, route, pool, upsample, yolo };

  bool has_weights() const { return kind == Kind::convolution || kind == Kind::head; }

  Kind kind;
  // These are the numbers of output and input channels.
  int64_t channels = 0;
  int64_t inputs = 0;
  int64_t size = 1;
  int64_t stride = 1;
  std::vector<int64_t> from;
  bool is_backbone = false;
};

// Returns the sections of YOLOv3 or YOLOv3-tiny (Redmon and Farhadi, 2018), in Darknet's order.
std::vector<Section> sections_of(const std::string& preset, int64_t classes);

// Names one weight tensor. weights_of() lists them in Darknet's file order, with the kernel last.
struct WeightSpec {
  std::string name;
  std::vector<int64_t> shape;
};
std::vector<WeightSpec> weights_of(const std::vector<Section>& sections, size_t index);

// Builds the network. It maps an input of shape (height, width, 3) to one output for each scale, of
// shape (rows, columns, anchors * (kBoxValues + classes)).
abreast::Model build_network(const ModelConfig& config, bool freezes_backbone = false);

}  // namespace recipes::detect
