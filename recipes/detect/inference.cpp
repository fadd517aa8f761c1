// This file has the `evaluate`, `predict` and `export` commands, which use a trained model.

#include <ranges>
#include <set>

#include "common/saved_model.h"
#include "detect/average_precision.h"
#include "detect/commands.h"
#include "detect/darknet.h"
#include "detect/drawing.h"
#include "detect/image.h"
#include "detect/yolo_head.h"

namespace recipes::detect {
namespace {

using abreast::Tensors;
using DetectionsPerImage = std::vector<std::vector<Detection>>;

abreast::Flag model_flag(std::string& path) {
  return {"MODEL", &path, "PATH", "The --out of `train`, or the weights in it"};
}

ModelConfig load_config(const SavedModel& saved) {
  auto config = saved.config_as<ModelConfig>();
  saved.check_against(build_network(config));
  return config;
}

void check_fraction(const char* option, double value) {
  if (value > 1) throw bad_input("{}: expected a number from 0 to 1, not {}", option, value);
}

struct Inference {
  std::vector<abreast::Flag> flags_with(std::vector<abreast::Flag> own) {
    own.insert(own.begin(), model_flag(model));
    own.insert(own.end(),
               {{"size", &size, "N|WxH", "Of the network's input (default: as in training)"},
                {"min-score", &min_score, "F", "Leave out what is less certain"},
                {"nms-iou", &nms_iou, "F", "Suppress a box that overlaps a better one by more"},
                {"json", &prints_json, "", "Print JSON"},
                sample_filter.flag()});
    return own;
  }

  abreast::Preparation prepare_with(
      const std::function<std::vector<ImageRecord>(const ModelConfig&)>& read) const {
    check_fraction("--min-score", min_score);
    check_fraction("--nms-iou", nms_iou);
    const SavedModel saved(model, kProgram);
    ModelConfig config = load_config(saved);
    if (!size.empty()) config.size = parse_size(size);
    const nlohmann::json briefing{{"design", config}, {"scenes", read(config)}};
    return {.briefing = serialize(briefing),
            .options = {{"batch-size", 16}},
            .facts = {{"the pictures", fingerprint(briefing["scenes"])}},
            .weights = saved.arrays};
  }

  DetectionsPerImage detect_objects(abreast::Trainer& trainer, const ModelConfig& config,
                                    const std::vector<ImageRecord>& records) const {
    const auto transform_of = [&](int64_t index) {
      return ImageTransform::letterbox(records[index].size, config.size);
    };
    const abreast::Data data =
        make_dataset(std::ssize(records), [&](const abreast::Data::Sample& sample) {
          return Tensors{transform_of(sample.index).apply(records[sample.index].path)};
        });
    const YoloHead yolo_head(config);
    const auto read = [&](int64_t index, const Tensors& outputs) {
      std::vector<Detection> found =
          non_max_suppression(yolo_head.detections(outputs, min_score), nms_iou);
      for (Detection& one : found)
        one.box = transform_of(index).to_image(one.box).intersect(records[index].size.box());
      std::erase_if(found, [](const Detection& one) { return one.box.area() == 0; });
      return serialize(found);
    };
    abreast::Model network = build_network(config);
    DetectionsPerImage per_image;
    for (const std::string& bytes : trainer.predict(network, data, read))
      per_image.push_back(nlohmann::json::from_cbor(bytes));
    return per_image;
  }

  std::string model, size;
  double min_score = 0.3;
  double nms_iou = 0.45;
  bool prints_json = false;
  SampleFilter sample_filter;
};

struct Evaluation : Inference {
  Evaluation() { min_score = 0.001; }

  std::vector<abreast::Flag> flags() {
    return flags_with(
        {{"DATA", &root, "DIR", "A Pascal VOC folder, in the standard layout or ImageAI's"},
         {"set", &set, "NAME",
          "A list in ImageSets/Main, or ImageAI's folder (default: val or validation)"},
         {"iou", &min_iou, "F", "The overlap with an object that counts as finding it"},
         {"eleven-points", &at_eleven_points, "", "Measure as VOC did in 2007"}});
  }

  abreast::Preparation prepare() const {
    check_fraction("--iou", min_iou);
    return prepare_with([&](const ModelConfig& config) {
      const VocDataset dataset(root);
      std::vector<ImageRecord> records =
          dataset.read(set.empty() ? dataset.validation_set() : set, sample_filter);
      const auto occurs = [&](const std::string& name) {
        return average_precision(name, records, DetectionsPerImage(records.size()), min_iou,
                                 at_eleven_points)
                   .objects > 0;
      };
      if (std::ranges::none_of(config.classes, occurs))
        throw bad_input("{} has no object of the model's classes", root);
      return records;
    });
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const ModelConfig config = briefing["design"];
    const std::vector<ImageRecord> records = briefing["scenes"];
    const DetectionsPerImage per_image = detect_objects(trainer, config, records);
    auto classes = nlohmann::ordered_json::array();
    double sum = 0;
    for (const std::string& name : config.classes) {
      const auto [objects, average] =
          average_precision(name, records, per_image, min_iou, at_eleven_points);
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
                  {"iou", min_iou},
                  {"pictures", records.size()},
                  {"classes", classes}});
    } else {
      fmt::print("mAP {:.4f} at IoU {}, on {} pictures\n", mean, min_iou, records.size());
    }
  }

  std::string root, set;
  double min_iou = 0.5;
  bool at_eleven_points = false;
};

struct Prediction : Inference {
  static constexpr std::string_view kEnding = ".boxes.jpg";

  std::vector<abreast::Flag> flags() {
    return flags_with(
        {{"PICTURES", &given, "PATH", "JPEG, PNG or BMP files, or folders of them"},
         {"out", &out, "DIR", "Draw the boxes, and write each there as NAME.boxes.jpg"}});
  }

  Path drawing_of(const Path& image) const { return (out / image.stem()) += kEnding; }

  std::vector<Path> images() const {
    std::vector<Path> all;
    for (const Path path : given) {
      if (std::error_code absent; !is_directory(path, absent)) {
        all.push_back(path);
        continue;
      }
      std::ranges::copy_if(files_in(path), std::back_inserter(all), [](const Path& file) {
        return has_image_extension(file) && !file.string().ends_with(kEnding);
      });
    }
    std::set<Path> drawings;
    for (const Path& image : all) {
      if (!out.empty() && !drawings.insert(drawing_of(image)).second)
        throw bad_input("two pictures would both be drawn as {}", drawing_of(image).string());
    }
    return all;
  }

  abreast::Preparation prepare() const {
    return prepare_with([&](const ModelConfig&) {
      const std::vector<Path> all = images();
      return sample_filter.keep_valid("the command line", std::ssize(all), [&](int64_t i) {
        return ImageRecord{all[i], read_image(all[i], Size{1, 1}).size, {}};
      });
    });
  }

  void draw_all(const ModelConfig& config, const ImageRecord& record,
                const std::vector<Detection>& found) const {
    const at::Tensor pixels = read_image(record.path).pixels;
    for (const Detection& one : std::views::reverse(found))
      draw(pixels, one, std::ranges::find(config.classes, one.name) - config.classes.begin());
    write_jpeg(drawing_of(record.path), pixels);
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const ModelConfig config = briefing["design"];
    const std::vector<ImageRecord> records = briefing["scenes"];
    const DetectionsPerImage per_image = detect_objects(trainer, config, records);
    if (!out.empty())
      parallel_for(std::ssize(records),
                   [&](int64_t i) { draw_all(config, records[i], per_image[i]); });
    auto rows = nlohmann::ordered_json::array();
    for (size_t i = 0; i < records.size(); ++i) {
      rows.push_back({{"file", records[i].path}, {"detections", nlohmann::json(per_image[i])}});
      if (prints_json) continue;
      for (const auto& [name, box, score] : per_image[i]) {
        fmt::print("{}\t{}\t{:.3f}\t{:.1f}\t{:.1f}\t{:.1f}\t{:.1f}\n", records[i].path, name, score,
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
    write_darknet(prefix, load_config(saved), saved.arrays);
    fmt::print("wrote {0}.weights, {0}.cfg and {0}.names\n", prefix);
    return {};
  }

  std::string model, prefix;
  bool overwrites = false;
};

}  // namespace

abreast::Command evaluate_command() {
  return make_command<Evaluation>("evaluate", "Measure a model's mean average precision",
                                  abreast::Command::Work::prediction);
}

abreast::Command predict_command() {
  return make_command<Prediction>("predict", "Find the objects in pictures, and draw their boxes",
                                  abreast::Command::Work::prediction);
}

abreast::Command export_command() {
  return make_command<Export>("export", "Write a model in Darknet's format");
}

}  // namespace recipes::detect
