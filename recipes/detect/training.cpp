// This file has the `anchors` and `train` commands, which read a training set.

#include <fmt/ranges.h>

#include "detect/commands.h"
#include "detect/pretrained.h"
#include "detect/yolo_head.h"

namespace recipes::detect {
namespace {

using abreast::Tensors;

struct DatasetCommand {
  std::vector<abreast::Flag> data_flags() {
    return {{"DATA", &root, "DIR", "Pictures with Pascal VOC annotations"},
            {"set", &set, "NAME", "A list in ImageSets/Main, or a folder (default: train)"},
            {"classes", &config.classes, "LIST", "The objects to find (default: all)"},
            {"preset", &config.preset, "full|tiny", "YOLOv3, or YOLOv3-tiny"},
            {"size", &size, "N|WxH", "Of the network's input, in multiples of 32"},
            sample_filter.flag()};
  }

  // Reads the training set, and stores the input size and the classes in `config`.
  std::vector<ImageRecord> read(const VocDataset& dataset) {
    config.size = parse_size(size);
    if (set.empty()) set = dataset.training_set();
    std::vector<ImageRecord> records = dataset.read(set, sample_filter);
    config.classes = classes_among(records, config.classes);
    return records;
  }

  // Clusters the boxes unless anchors were given. Returns a summary of how well the anchors fit.
  std::string fit_anchors(const std::vector<ImageRecord>& records) {
    const std::vector<BoxSize> boxes = box_sizes_in(records, config.classes, config.size);
    if (config.anchors.empty())
      config.anchors = find_anchors(boxes, config.scales() * kAnchorsPerScale);
    config.check();
    return fmt::format("anchors {}\nmean IoU {:.4f}, over {} boxes at {}x{}\n",
                       anchors_text(config.anchors), mean_iou(boxes, config.anchors), boxes.size(),
                       config.size.width, config.size.height);
  }

  std::string root, set;
  std::string size = "416";
  ModelConfig config;
  SampleFilter sample_filter;
};

struct Clustering : DatasetCommand {
  std::vector<abreast::Flag> flags() { return data_flags(); }

  abreast::Preparation prepare() {
    fmt::print("{}", fit_anchors(read(VocDataset(root))));
    return {};
  }
};

struct Training : DatasetCommand {
  std::vector<abreast::Flag> flags() {
    std::vector<abreast::Flag> all = data_flags();
    all.insert(
        all.end(),
        {{"val-set", &validation, "NAME",
          "To validate on, or none (default: val, validation or valid)"},
         {"anchors", &anchors, "LIST",
          "Widths and heights, smallest first (default: as `anchors` finds)"},
         {"weights", &weights, "PATH", "Begin with these: Darknet's, Keras', or of an earlier run"},
         {"freeze-backbone", &freezes_backbone, "", "Train only what follows the backbone"},
         {"no-augment", &no_augment, "", "Only letterbox the pictures"},
         {"cache", &caches, "", "Keep the letterboxed pictures in memory; needs --no-augment"}});
    return all;
  }

  abreast::Preparation prepare() {
    if (freezes_backbone && weights.empty()) throw bad_input("--freeze-backbone needs --weights");
    if (caches && !no_augment) throw bad_input("--cache needs --no-augment");
    config.anchors = parse_anchors(anchors);
    std::optional<Pretrained> pretrained;
    if (!weights.empty()) pretrained.emplace(weights, config.preset);
    const VocDataset dataset(root);
    nlohmann::json briefing{{"train", read(dataset)}};
    if (validation.empty()) validation = set == "trainval" ? "" : dataset.validation_set();
    briefing["validation"] = validation.empty() || validation == "none"
                                 ? std::vector<ImageRecord>()
                                 : dataset.read(validation, sample_filter);

    if (pretrained && pretrained->saved_config && pretrained->has_heads_for(config) &&
        anchors.empty())
      config.anchors = pretrained->saved_config->anchors;
    fmt::print(stderr, "classes {}\n{}", fmt::join(config.classes, ", "),
               fit_anchors(briefing["train"]));
    if (pretrained) {
      fmt::print(stderr, "beginning with the weights of {}{}\n", weights,
                 pretrained->has_heads_for(config) ? "" : ", and with new heads for these classes");
    }
    briefing["design"] = config;
    return {.briefing = serialize(briefing),
            .options = {{"optimizer", "adam"},
                        {"learning-rate", 1e-3},
                        {"schedule", "CosineDecay(warmup_steps=50)"},
                        {"batch-size", 16}},
            .facts = {{"the design", briefing["design"].dump()},
                      {"the pictures", fingerprint(briefing["train"])},
                      {"the pictures to validate on", fingerprint(briefing["validation"])},
                      {"--freeze-backbone", fmt::to_string(freezes_backbone)},
                      {"--no-augment", fmt::to_string(no_augment)}},
            .weights = initial_weights(config, pretrained)};
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const auto resolved = briefing["design"].get<ModelConfig>();
    const YoloHead yolo_head(resolved);
    const auto labelled = [&](const std::vector<ImageRecord>& records, bool augments) {
      const MakeSample make = [&, records, augments](const abreast::Data::Sample& sample) {
        const ImageRecord& record = records[sample.index];
        const ImageTransform transform =
            augments ? ImageTransform::augmented(record.size, resolved.size, Rng(sample.seed))
                     : ImageTransform::letterbox(record.size, resolved.size);
        Tensors tensors = yolo_head.labels_for(record, transform);
        tensors.insert(tensors.begin(), transform.apply(record.path));
        return tensors;
      };
      return make_dataset(std::ssize(records), caches ? cached(std::ssize(records), make) : make);
    };
    std::optional<abreast::Data> validation_data;
    if (!briefing["validation"].empty())
      validation_data = labelled(briefing["validation"], /*augments=*/false);
    abreast::Model model = build_network(resolved, freezes_backbone);
    const auto loss = [&](const Tensors& outputs, const Tensors& labels) {
      const at::Tensor losses = yolo_head.loss(outputs, labels);
      return abreast::LossValue(losses.sum(), losses.new_full({}, losses.size(0)));
    };
    trainer.fit(model, labelled(briefing["train"], !no_augment), loss, validation_data);
  }

  std::string validation, weights;
  std::vector<std::string> anchors;
  bool freezes_backbone = false;
  bool no_augment = false;
  bool caches = false;
};

}  // namespace

abreast::Command anchors_command() {
  return make_command<Clustering>("anchors", "Cluster the boxes of a training set");
}

abreast::Command train_command() {
  return make_command<Training>("train", "Train YOLOv3 on pictures and their boxes",
                                abreast::Command::Work::training);
}

}  // namespace recipes::detect
