#pragma once

#include <abreast/model.h>

#include "detect/anchors.h"

namespace recipes::detect {

constexpr const char* kProgram = "abreast-detect";
constexpr int64_t kAnchorsPerScale = 3;
constexpr int64_t kBoxValues = 5;      // x, y, width, height, and whether there is an object
constexpr double kNormEpsilon = 1e-6;  // Darknet's

// What is saved with the weights.
struct ModelConfig {
  std::string preset = "full";
  Size size;
  std::vector<std::string> classes;
  std::vector<BoxSize> anchors;

  int64_t scales() const { return preset == "tiny" ? 2 : 3; }
  // The coarsest scale is the first output, and has the last anchors.
  static int64_t stride_of(int64_t scale) { return 32 >> scale; }
  int64_t first_anchor_of(int64_t scale) const { return (scales() - 1 - scale) * kAnchorsPerScale; }
  void check() const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelConfig, preset, size, classes, anchors)

// "416", or "640x480".
Size parse_size(const std::string& text);

// One section of a Darknet .cfg. It takes the output of the one before, unless it is a route.
struct Section {
  enum class Kind : uint8_t { convolution, head, shortcut, route, pool, upsample, yolo };

  bool has_weights() const { return kind == Kind::convolution || kind == Kind::head; }

  Kind kind;
  int64_t channels = 0;  // of its output
  int64_t inputs = 0;    // likewise
  int64_t size = 1;
  int64_t stride = 1;
  std::vector<int64_t> from;
  bool is_backbone = false;
};

// YOLOv3 or YOLOv3-tiny, after Redmon and Farhadi (2018), numbered as in Darknet.
std::vector<Section> sections_of(const std::string& preset, int64_t classes);

// A section's weights, in the order of Darknet's files. The kernel is the last.
struct WeightSpec {
  std::string name;
  std::vector<int64_t> shape;
};
std::vector<WeightSpec> weights_of(const std::vector<Section>& sections, size_t index);

// From (height, width, 3) to each scale's (rows, columns, anchors × (kBoxValues + classes)).
abreast::Model build_network(const ModelConfig& config, bool freezes_backbone = false);

}  // namespace recipes::detect
