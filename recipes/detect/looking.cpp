// The commands that use a trained model.

#include <ranges>
#include <set>

#include "common/saved_model.h"
#include "detect/commands.h"
#include "detect/darknet.h"
#include "detect/drawing.h"
#include "detect/picture.h"
#include "detect/precision.h"
#include "detect/slots.h"

namespace recipes::detect {
namespace {

using abreast::Tensors;
using Findings = std::vector<std::vector<Detection>>;

abreast::Flag model_flag(std::string& path) {
  return {"MODEL", &path, "PATH", "The --out of `train`, or the weights in it"};
}

Design design_of(const SavedModel& saved) {
  auto design = saved.design_as<Design>();
  saved.check_against(build_network(design));
  return design;
}

void check_fraction(const char* option, double value) {
  if (value > 1) throw bad_input("{}: expected a number from 0 to 1, not {}", option, value);
}

struct Looking {
  std::vector<abreast::Flag> flags_around(std::vector<abreast::Flag> own) {
    own.insert(own.begin(), model_flag(model));
    own.insert(own.end(),
               {{"size", &size, "N|WxH", "Of the network's input (default: as in training)"},
                {"min-score", &least_score, "F", "Leave out what is less certain"},
                {"nms-iou", &most_iou, "F", "Suppress a box that overlaps a better one by more"},
                {"json", &prints_json, "", "Print JSON"},
                screening.flag()});
    return own;
  }

  abreast::Preparation prepare_with(
      const std::function<std::vector<Scene>(const Design&)>& read) const {
    check_fraction("--min-score", least_score);
    check_fraction("--nms-iou", most_iou);
    const SavedModel saved(model, kProgram);
    Design design = design_of(saved);
    if (!size.empty()) design.size = parse_size(size);
    const nlohmann::json briefing{{"design", design}, {"scenes", read(design)}};
    return {.briefing = packed(briefing),
            .options = {{"batch-size", 16}},
            .facts = {{"the pictures", fingerprint(briefing["scenes"])}},
            .weights = saved.arrays};
  }

  Findings look(abreast::Trainer& trainer, const Design& design,
                const std::vector<Scene>& scenes) const {
    const auto framing_of = [&](int64_t index) {
      return Framing::letterbox(scenes[index].size, design.size);
    };
    const abreast::Data data =
        data_of(std::ssize(scenes), [&](const abreast::Data::Sample& sample) {
          return Tensors{framing_of(sample.index).paint(scenes[sample.index].path)};
        });
    const Slots slots(design);
    const auto read = [&](int64_t index, const Tensors& outputs) {
      std::vector<Detection> found =
          suppress_overlaps(slots.detections(outputs, least_score), most_iou);
      for (Detection& one : found)
        one.box = framing_of(index).to_picture(one.box).within(scenes[index].size.box());
      std::erase_if(found, [](const Detection& one) { return one.box.area() == 0; });
      return packed(found);
    };
    abreast::Model network = build_network(design);
    Findings findings;
    for (const std::string& bytes : trainer.predict(network, data, read))
      findings.push_back(nlohmann::json::from_cbor(bytes));
    return findings;
  }

  std::string model, size;
  double least_score = 0.3;
  double most_iou = 0.45;
  bool prints_json = false;
  Screening screening;
};

struct Evaluation : Looking {
  Evaluation() { least_score = 0.001; }

  std::vector<abreast::Flag> flags() {
    return flags_around(
        {{"DATA", &root, "DIR", "A Pascal VOC folder, in the standard layout or ImageAI's"},
         {"set", &set, "NAME",
          "A list in ImageSets/Main, or ImageAI's folder (default: val or validation)"},
         {"iou", &least_iou, "F", "The overlap with an object that counts as finding it"},
         {"eleven-points", &at_eleven_points, "", "Measure as VOC did in 2007"}});
  }

  abreast::Preparation prepare() const {
    check_fraction("--iou", least_iou);
    return prepare_with([&](const Design& design) {
      const Folder folder(root);
      std::vector<Scene> scenes =
          folder.read(set.empty() ? folder.validation_set() : set, screening);
      const auto occurs = [&](const std::string& name) {
        return average_precision(name, scenes, Findings(scenes.size()), least_iou, at_eleven_points)
                   .objects > 0;
      };
      if (std::ranges::none_of(design.classes, occurs))
        throw bad_input("{} has no object of the model's classes", root);
      return scenes;
    });
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const Design design = briefing["design"];
    const std::vector<Scene> scenes = briefing["scenes"];
    const Findings findings = look(trainer, design, scenes);
    auto classes = nlohmann::ordered_json::array();
    double sum = 0;
    for (const std::string& name : design.classes) {
      const auto [objects, average] =
          average_precision(name, scenes, findings, least_iou, at_eleven_points);
      if (!prints_json)
        fmt::print("{:<20} {:>6} objects   AP {}\n", name, objects,
                   objects > 0 ? fmt::format("{:.4f}", average) : "-");
      if (objects > 0)
        classes.push_back({{"name", name}, {"objects", objects}, {"average_precision", average}});
      sum += average;
    }
    const double mean = sum / static_cast<double>(classes.size());
    if (prints_json) {
      print_json({{"mean_average_precision", mean},
                  {"iou", least_iou},
                  {"pictures", scenes.size()},
                  {"classes", classes}});
    } else {
      fmt::print("mAP {:.4f} at IoU {}, on {} pictures\n", mean, least_iou, scenes.size());
    }
  }

  std::string root, set;
  double least_iou = 0.5;
  bool at_eleven_points = false;
};

struct Prediction : Looking {
  static constexpr std::string_view kEnding = ".boxes.jpg";

  std::vector<abreast::Flag> flags() {
    return flags_around(
        {{"PICTURES", &given, "PATH", "JPEG, PNG or BMP files, or folders of them"},
         {"out", &out, "DIR", "Draw the boxes, and write each there as NAME.boxes.jpg"}});
  }

  Path drawing_of(const Path& picture) const { return (out / picture.stem()) += kEnding; }

  std::vector<Path> pictures() const {
    std::vector<Path> all;
    for (const Path path : given) {
      if (std::error_code absent; !is_directory(path, absent)) {
        all.push_back(path);
        continue;
      }
      std::ranges::copy_if(files_in(path), std::back_inserter(all), [](const Path& file) {
        return has_picture_name(file) && !file.string().ends_with(kEnding);
      });
    }
    std::set<Path> drawings;
    for (const Path& picture : all) {
      if (!out.empty() && !drawings.insert(drawing_of(picture)).second)
        throw bad_input("two pictures would both be drawn as {}", drawing_of(picture).string());
    }
    return all;
  }

  abreast::Preparation prepare() const {
    return prepare_with([&](const Design&) {
      const std::vector<Path> all = pictures();
      return screening.sift("the command line", std::ssize(all), [&](int64_t i) {
        return Scene{all[i], read_picture(all[i], Size{1, 1}).size, {}};
      });
    });
  }

  void draw_all(const Design& design, const Scene& scene,
                const std::vector<Detection>& found) const {
    const at::Tensor pixels = read_picture(scene.path).pixels;
    for (const Detection& one : std::views::reverse(found))
      draw(pixels, one, std::ranges::find(design.classes, one.name) - design.classes.begin());
    write_jpeg(drawing_of(scene.path), pixels);
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const Design design = briefing["design"];
    const std::vector<Scene> scenes = briefing["scenes"];
    const Findings findings = look(trainer, design, scenes);
    if (!out.empty())
      in_parallel(std::ssize(scenes), [&](int64_t i) { draw_all(design, scenes[i], findings[i]); });
    auto rows = nlohmann::ordered_json::array();
    for (size_t i = 0; i < scenes.size(); ++i) {
      rows.push_back({{"file", scenes[i].path}, {"detections", nlohmann::json(findings[i])}});
      if (prints_json) continue;
      for (const auto& [name, box, score] : findings[i]) {
        fmt::print("{}\t{}\t{:.3f}\t{:.1f}\t{:.1f}\t{:.1f}\t{:.1f}\n", scenes[i].path, name, score,
                   box.left, box.top, box.right, box.bottom);
      }
    }
    if (prints_json) print_json({{"pictures", rows}});
  }

  std::vector<std::string> given;
  std::string out;
};

struct Export {
  std::vector<abreast::Flag> flags() {
    return {model_flag(model),
            {"PREFIX", &prefix, "PATH", "To write as PREFIX.weights, PREFIX.cfg and PREFIX.names"},
            {"overwrite", &overwrites, "", "Replace those files"}};
  }

  abreast::Preparation prepare() const {
    for (const char* ending : {".weights", ".cfg", ".names"}) {
      if (std::error_code absent; !overwrites && exists(Path(prefix + ending), absent))
        throw BadInput(prefix + ending + " is there already",
                       "choose another prefix, or add --overwrite");
    }
    const SavedModel saved(model, kProgram);
    write_darknet(prefix, design_of(saved), saved.arrays);
    fmt::print("wrote {0}.weights, {0}.cfg and {0}.names\n", prefix);
    return {};
  }

  std::string model, prefix;
  bool overwrites = false;
};

}  // namespace

abreast::Command evaluate_command() {
  return command_of<Evaluation>("evaluate", "Measure a model's mean average precision",
                                abreast::Command::Work::prediction);
}

abreast::Command predict_command() {
  return command_of<Prediction>("predict", "Find the objects in pictures, and draw their boxes",
                                abreast::Command::Work::prediction);
}

abreast::Command export_command() {
  return command_of<Export>("export", "Write a model in Darknet's format");
}

}  // namespace recipes::detect
