#include "detect/folder.h"

#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "detect/annotation.h"
#include "detect/picture.h"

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

// The names are in lower case, and the folder's may be in any.
std::optional<Path> subfolder(const Path& parent, std::initializer_list<std::string_view> names) {
  for (const Path& folder : entries_of(parent, /*are_folders=*/true)) {
    if (std::ranges::count(names, lowercase(folder.filename())) > 0) return folder;
  }
  return std::nullopt;
}

// Annotations and pictures, each in a folder of their own or side by side.
class Shelf {
 public:
  explicit Shelf(const Path& folder) {
    const std::optional<Path> pictures = subfolder(folder, {"jpegimages", "images"});
    const std::optional<Path> annotations = subfolder(folder, {"annotations"});
    has_annotations_folder_ = annotations.has_value();
    annotations_ = annotations.value_or(folder);
    for (const std::optional<Path>& place : {pictures, annotations, std::optional(folder)}) {
      for (const Path& file : place ? files_in(*place) : std::vector<Path>()) {
        if (has_picture_name(file)) pictures_.emplace(file.stem(), file);
        const bool is_in_place = !annotations || place == annotations;
        if (is_in_place && lowercase(file.extension()) == ".xml") files_.emplace(file.stem(), file);
      }
    }
  }

  // A stray XML file does not make a data set.
  bool is_data_set() const {
    return has_annotations_folder_ || (!files_.empty() && has_pictures());
  }
  bool has_pictures() const { return !pictures_.empty(); }

  std::vector<std::string> names() const {
    const auto keys = std::views::keys(files_);
    return {keys.begin(), keys.end()};
  }

  Scene examine(const std::string& name) const {
    auto found = files_.find(name);
    // A list may have the files' whole names.
    if (const Path file(name);
        found == files_.end() && (has_picture_name(file) || lowercase(file.extension()) == ".xml"))
      found = files_.find(file.stem());
    if (found == files_.end())
      throw bad_input("{}: there is no such file", (annotations_ / (name + ".xml")).string());
    try {
      return scene_of(found->first, parse_annotation(read_file(found->second)));
    } catch (const BadInput& fault) {
      throw bad_input("{}: {}", found->second.string(), fault.what());
    }
  }

 private:
  // Files are renamed more often than the names inside them are, so those come second.
  Path picture_for(const std::string& name, const std::string& given) const {
    const Path file = given.substr(given.find_last_of("/\\") + 1);
    for (const std::string& stem : {name, file.stem().string()}) {
      const auto [first, end] = pictures_.equal_range(stem);
      const auto same = std::find_if(
          first, end, [&](const auto& entry) { return entry.second.filename() == file; });
      if (first != end) return (same == end ? first : same)->second;
    }
    throw bad_input("there is no picture of its name, or of the name {:?} that it gives", given);
  }

  Scene scene_of(const std::string& name, Annotation annotation) const {
    const Path path = picture_for(name, annotation.file_name);
    const Picture picture = read_picture(path, Size{1, 1});
    const Size given = annotation.size;
    const bool differs = given.width > 0 && given.height > 0 && given != picture.size;
    // Some tools show a photograph as it is stored, and not upright.
    if (differs && !(picture.orientation.transposes && given == picture.size.turned())) {
      throw bad_input("it is for {}x{} pixels, and {} has {}x{}", given.width, given.height,
                      path.filename().string(), picture.size.width, picture.size.height);
    }
    for (size_t number = 0; Object& object : annotation.objects) {
      ++number;
      object.box = annotation.in_pixels(object.box, differs ? given : picture.size);
      if (differs) object.box = picture.orientation.upright(object.box, picture.size);
      object.box = object.box.within(picture.size.box());
      if (object.box.area() == 0)
        throw bad_input("object {} ({}) is outside the picture", number, object.name);
    }
    return {path, picture.size, std::move(annotation.objects)};
  }

  bool has_annotations_folder_ = false;
  Path annotations_;
  std::map<std::string, Path> files_;
  std::multimap<std::string, Path> pictures_;
};

}  // namespace

Folder::Folder(Path root) : root_(std::move(root)), sets_are_folders_(!Shelf(root_).is_data_set()) {
  if (sets_are_folders_) {
    for (const Path& folder : entries_of(root_, /*are_folders=*/true)) {
      if (Shelf(folder).is_data_set()) sets_[folder.filename()] = folder;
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

std::string Folder::first_of(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    if (sets_.contains(name)) return name;
    for (const std::string& set : std::views::keys(sets_)) {
      if (lowercase(set) == name) return set;
    }
  }
  return "";
}

std::string Folder::validation_set() const {
  return first_of({"val", "validation", "valid"});
}

std::vector<Scene> Folder::read(const std::string& set, const Screening& screening) const {
  if (set.empty() ? !sets_.empty() : !sets_.contains(set)) {
    throw BadInput(set.empty() ? fmt::format("{} needs --set", root_.string())
                               : fmt::format("{} has no set {:?}", root_.string(), set),
                   sets_.empty()
                       ? "it has no sets"
                       : fmt::format("it has: {}", fmt::join(std::views::keys(sets_), ", ")));
  }
  const Path source = set.empty() ? root_ : sets_.at(set);
  const Shelf shelf(sets_are_folders_ ? source : root_);
  if (!shelf.has_pictures())
    throw bad_input("{} has no pictures, in it or in a folder JPEGImages or images",
                    (sets_are_folders_ ? source : root_).string());
  std::vector<std::string> names =
      sets_are_folders_ || set.empty() ? shelf.names() : abreast::read_lines(source);
  std::ranges::transform(names, names.begin(), trimmed);
  std::erase(names, "");
  return screening.sift(source, std::ssize(names),
                        [&](int64_t i) { return shelf.examine(names[i]); });
}

std::vector<Path> files_in(const Path& folder) {
  return entries_of(folder, /*are_folders=*/false);
}

std::vector<std::string> classes_among(const std::vector<Scene>& scenes,
                                       const std::vector<std::string>& chosen) {
  std::set<std::string> all;
  for (const Scene& scene : scenes) {
    for (const Object& object : scene.objects) all.insert(object.name);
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
