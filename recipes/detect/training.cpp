// The commands that begin with a training set.

#include <fmt/ranges.h>

#include "detect/commands.h"
#include "detect/slots.h"
#include "detect/transfer.h"

namespace recipes::detect {
namespace {

using abreast::Tensors;

struct Survey {
  std::vector<abreast::Flag> data_flags() {
    return {{"DATA", &root, "DIR", "Pictures with Pascal VOC annotations"},
            {"set", &set, "NAME", "A list in ImageSets/Main, or a folder (default: train)"},
            {"classes", &design.classes, "LIST", "The objects to find (default: all)"},
            {"preset", &design.preset, "full|tiny", "YOLOv3, or YOLOv3-tiny"},
            {"size", &size, "N|WxH", "Of the network's input, in multiples of 32"},
            screening.flag()};
  }

  // Settles the size and the classes.
  std::vector<Scene> read(const Folder& folder) {
    design.size = parse_size(size);
    if (set.empty()) set = folder.training_set();
    std::vector<Scene> scenes = folder.read(set, screening);
    design.classes = classes_among(scenes, design.classes);
    return scenes;
  }

  // Finds the anchors, unless there are some, and says how well they do.
  std::string fit_anchors(const std::vector<Scene>& scenes) {
    const std::vector<Extent> boxes = extents_in(scenes, design.classes, design.size);
    if (design.anchors.empty())
      design.anchors = find_anchors(boxes, design.scales() * kAnchorsPerScale);
    design.check();
    return fmt::format("anchors {}\nmean IoU {:.4f}, over {} boxes at {}x{}\n",
                       anchors_text(design.anchors), mean_iou(boxes, design.anchors), boxes.size(),
                       design.size.width, design.size.height);
  }

  std::string root, set;
  std::string size = "416";
  Design design;
  Screening screening;
};

struct Clustering : Survey {
  std::vector<abreast::Flag> flags() { return data_flags(); }

  abreast::Preparation prepare() {
    fmt::print("{}", fit_anchors(read(Folder(root))));
    return {};
  }
};

struct Training : Survey {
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
         {"no-augment", &is_plain, "", "Only letterbox the pictures"},
         {"cache", &caches, "", "Keep the letterboxed pictures in memory; needs --no-augment"}});
    return all;
  }

  abreast::Preparation prepare() {
    if (freezes_backbone && weights.empty()) throw bad_input("--freeze-backbone needs --weights");
    if (caches && !is_plain) throw bad_input("--cache needs --no-augment");
    design.anchors = parse_anchors(anchors);
    std::optional<Donor> donor;
    if (!weights.empty()) donor.emplace(weights, design.preset);
    const Folder folder(root);
    nlohmann::json briefing{{"train", read(folder)}};
    if (validation.empty()) validation = set == "trainval" ? "" : folder.validation_set();
    briefing["validation"] = validation.empty() || validation == "none"
                                 ? std::vector<Scene>()
                                 : folder.read(validation, screening);

    if (donor && donor->known && donor->suits(design) && anchors.empty())
      design.anchors = donor->known->anchors;
    fmt::print(stderr, "classes {}\n{}", fmt::join(design.classes, ", "),
               fit_anchors(briefing["train"]));
    if (donor) {
      fmt::print(stderr, "beginning with the weights of {}{}\n", weights,
                 donor->suits(design) ? "" : ", and with new heads for these classes");
    }
    briefing["design"] = design;
    return {.briefing = packed(briefing),
            .options = {{"optimizer", "adam"},
                        {"learning-rate", 1e-3},
                        {"schedule", "CosineDecay(warmup_steps=50)"},
                        {"batch-size", 16}},
            .facts = {{"the design", briefing["design"].dump()},
                      {"the pictures", fingerprint(briefing["train"])},
                      {"the pictures to validate on", fingerprint(briefing["validation"])},
                      {"--freeze-backbone", fmt::to_string(freezes_backbone)},
                      {"--no-augment", fmt::to_string(is_plain)}},
            .weights = first_weights(design, donor)};
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const auto settled = briefing["design"].get<Design>();
    const Slots slots(settled);
    const auto labelled = [&](const std::vector<Scene>& scenes, bool augments) {
      const MakeSample make = [&, scenes, augments](const abreast::Data::Sample& sample) {
        const Scene& scene = scenes[sample.index];
        const Framing framing =
            augments ? Framing::augmented(scene.size, settled.size, Dice(sample.seed))
                     : Framing::letterbox(scene.size, settled.size);
        Tensors tensors = slots.labels_for(scene, framing);
        tensors.insert(tensors.begin(), framing.paint(scene.path));
        return tensors;
      };
      return data_of(std::ssize(scenes), caches ? cached(std::ssize(scenes), make) : make);
    };
    std::optional<abreast::Data> checks;
    if (!briefing["validation"].empty())
      checks = labelled(briefing["validation"], /*augments=*/false);
    abreast::Model model = build_network(settled, freezes_backbone);
    const auto loss = [&](const Tensors& outputs, const Tensors& labels) {
      return slots.loss(outputs, labels);
    };
    trainer.fit(model, labelled(briefing["train"], !is_plain), loss, checks);
  }

  std::string validation, weights;
  std::vector<std::string> anchors;
  bool freezes_backbone = false;
  bool is_plain = false;
  bool caches = false;
};

}  // namespace

abreast::Command anchors_command() {
  return command_of<Clustering>("anchors", "Cluster the boxes of a training set");
}

abreast::Command train_command() {
  return command_of<Training>("train", "Train YOLOv3 on pictures and their boxes",
                              abreast::Command::Work::training);
}

}  // namespace recipes::detect
