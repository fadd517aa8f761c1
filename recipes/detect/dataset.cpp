#include "detect/dataset.h"

#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "detect/annotation.h"
#include "detect/image.h"

namespace recipes::detect {
namespace {

std::vector<Path> entries_of(const Path& folder, bool are_folders) {
  std::vector<Path> paths;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (std::error_code broken; !entry.path().filename().string().starts_with('.') &&
                                entry.is_directory(broken) == are_folders)
      paths.push_back(entry);
  }
  if (error) throw bad_input("cannot read {}: {}", folder.string(), error.message());
  std::ranges::sort(paths);
  return paths;
}

// Finds a subfolder with one of the names, ignoring its letter case. The names must be lower case.
std::optional<Path> subfolder(const Path& parent, std::initializer_list<std::string_view> names) {
  for (const Path& folder : entries_of(parent, /*are_folders=*/true)) {
    if (std::ranges::count(names, lowercase(folder.filename())) > 0) return folder;
  }
  return std::nullopt;
}

// Indexes a folder's images and annotations, which may be in separate subfolders or side by side.
class ImageDirectory {
 public:
  explicit ImageDirectory(const Path& folder) {
    const std::optional<Path> images = subfolder(folder, {"jpegimages", "images"});
    const std::optional<Path> annotations = subfolder(folder, {"annotations"});
    has_annotations_folder_ = annotations.has_value();
    annotations_ = annotations.value_or(folder);
    for (const std::optional<Path>& place : {images, annotations, std::optional(folder)}) {
      for (const Path& file : place ? files_in(*place) : std::vector<Path>()) {
        if (has_image_extension(file)) images_.emplace(file.stem(), file);
        const bool is_in_place = !annotations || place == annotations;
        if (is_in_place && lowercase(file.extension()) == ".xml") files_.emplace(file.stem(), file);
      }
    }
  }

  // An XML file with no images beside it is not enough to make the folder a data set.
  bool is_data_set() const { return has_annotations_folder_ || (!files_.empty() && has_images()); }
  bool has_images() const { return !images_.empty(); }

  std::vector<std::string> names() const {
    const auto keys = std::views::keys(files_);
    return {keys.begin(), keys.end()};
  }

  ImageRecord load(const std::string& name) const {
    auto found = files_.find(name);
    // A list in ImageSets may give file names with their extensions.
    if (const Path file(name); found == files_.end() &&
                               (has_image_extension(file) || lowercase(file.extension()) == ".xml"))
      found = files_.find(file.stem());
    if (found == files_.end())
      throw bad_input("{}: there is no such file", (annotations_ / (name + ".xml")).string());
    try {
      return record_of(found->first, parse_annotation(read_file(found->second)));
    } catch (const BadInput& fault) {
      throw bad_input("{}: {}", found->second.string(), fault.what());
    }
  }

 private:
  // The annotation's own file name is tried first, because people often rename files without
  // updating the <filename> inside them.
  Path image_for(const std::string& name, const std::string& given) const {
    const Path file = given.substr(given.find_last_of("/\\") + 1);
    for (const std::string& stem : {name, file.stem().string()}) {
      const auto [first, end] = images_.equal_range(stem);
      const auto same = std::find_if(
          first, end, [&](const auto& entry) { return entry.second.filename() == file; });
      if (first != end) return (same == end ? first : same)->second;
    }
    throw bad_input("there is no picture of its name, or of the name {:?} that it gives", given);
  }

  ImageRecord record_of(const std::string& name, Annotation annotation) const {
    const Path path = image_for(name, annotation.file_name);
    const Image image = read_image(path, Size{1, 1});
    const Size given = annotation.size;
    const bool differs = given.width > 0 && given.height > 0 && given != image.size;
    // Some annotation tools ignore EXIF rotation, so their boxes refer to the image as it is
    // stored.
    if (differs && !(image.orientation.transposes && given == image.size.transposed())) {
      throw bad_input("it is for {}x{} pixels, and {} has {}x{}", given.width, given.height,
                      path.filename().string(), image.size.width, image.size.height);
    }
    for (size_t number = 0; Object& object : annotation.objects) {
      ++number;
      object.box = annotation.in_pixels(object.box, differs ? given : image.size);
      if (differs) object.box = image.orientation.upright(object.box, image.size);
      object.box = object.box.intersect(image.size.box());
      if (object.box.area() == 0)
        throw bad_input("object {} ({}) is outside the picture", number, object.name);
    }
    return {path, image.size, std::move(annotation.objects)};
  }

  bool has_annotations_folder_ = false;
  Path annotations_;
  std::map<std::string, Path> files_;
  std::multimap<std::string, Path> images_;
};

}  // namespace

VocDataset::VocDataset(Path root)
    : root_(std::move(root)), sets_are_folders_(!ImageDirectory(root_).is_data_set()) {
  if (sets_are_folders_) {
    for (const Path& folder : entries_of(root_, /*are_folders=*/true)) {
      if (ImageDirectory(folder).is_data_set()) sets_[folder.filename()] = folder;
    }
    if (!sets_.empty()) return;
    throw BadInput(fmt::format("{} is not a Pascal VOC folder", root_.string()),
                   "it needs pictures and their .xml files, side by side or in JPEGImages/ and "
                   "Annotations/; or such a folder for each set, as in train/ and val/");
  }
  const std::optional<Path> sets = subfolder(root_, {"imagesets"});
  const std::optional<Path> lists = sets ? subfolder(*sets, {"main"}) : std::nullopt;
  for (const Path& file : lists ? files_in(*lists) : std::vector<Path>()) {
    if (lowercase(file.extension()) == ".txt") sets_[file.stem()] = file;
  }
}

std::string VocDataset::first_of(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    if (sets_.contains(name)) return name;
    for (const std::string& set : std::views::keys(sets_)) {
      if (lowercase(set) == name) return set;
    }
  }
  return "";
}

std::string VocDataset::validation_set() const {
  return first_of({"val", "validation", "valid"});
}

std::vector<ImageRecord> VocDataset::read(const std::string& set,
                                          const SampleFilter& sample_filter) const {
  if (set.empty() ? !sets_.empty() : !sets_.contains(set)) {
    throw BadInput(set.empty() ? fmt::format("{} needs --set", root_.string())
                               : fmt::format("{} has no set {:?}", root_.string(), set),
                   sets_.empty()
                       ? "it has no sets"
                       : fmt::format("it has: {}", fmt::join(std::views::keys(sets_), ", ")));
  }
  const Path source = set.empty() ? root_ : sets_.at(set);
  const ImageDirectory directory(sets_are_folders_ ? source : root_);
  if (!directory.has_images())
    throw bad_input("{} has no pictures, in it or in a folder JPEGImages or images",
                    (sets_are_folders_ ? source : root_).string());
  std::vector<std::string> names =
      sets_are_folders_ || set.empty() ? directory.names() : abreast::read_lines(source);
  std::ranges::transform(names, names.begin(), trimmed);
  std::erase(names, "");
  return sample_filter.keep_valid(source, std::ssize(names),
                                  [&](int64_t i) { return directory.load(names[i]); });
}

std::vector<Path> files_in(const Path& folder) {
  return entries_of(folder, /*are_folders=*/false);
}

std::vector<std::string> classes_among(const std::vector<ImageRecord>& records,
                                       const std::vector<std::string>& chosen) {
  std::set<std::string> all;
  for (const ImageRecord& record : records) {
    for (const Object& object : record.objects) all.insert(object.name);
  }
  if (all.empty()) throw bad_input("the annotations have no objects");
  for (const std::string& name : chosen) {
    if (std::ranges::count(chosen, name) > 1) throw bad_input("--classes has {:?} twice", name);
    if (!all.contains(name))
      throw BadInput(fmt::format("--classes: no object is a {:?}", name),
                     fmt::format("there are: {}", fmt::join(all, ", ")));
  }
  return chosen.empty() ? std::vector(all.begin(), all.end()) : chosen;
}

}  // namespace recipes::detect
