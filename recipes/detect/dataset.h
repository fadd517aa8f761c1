#pragma once

#include "common/sample_filter.h"
#include "detect/boxes.h"

namespace recipes::detect {

// Describes an image and its objects. The size and the boxes are those after EXIF rotation.
struct ImageRecord {
  std::string path;
  Size size;
  std::vector<Object> objects;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ImageRecord, path, size, objects)

// Reads a data set with Pascal VOC annotations. In the layouts of Pascal VOC and labelImg, the sets
// (splits) are lists in ImageSets/Main. In those of ImageAI and Roboflow, they are folders.
class VocDataset {
 public:
  explicit VocDataset(Path root);

  // These return the name of the set, or "" if there is no such set.
  std::string training_set() const { return first_of({"train", "trainval"}); }
  std::string validation_set() const;

  // Reads one set. If the data set is not divided into sets, pass "" to read all of it.
  std::vector<ImageRecord> read(const std::string& set, const SampleFilter& sample_filter) const;

 private:
  std::string first_of(std::initializer_list<const char*> names) const;

  Path root_;
  bool sets_are_folders_ = false;
  std::map<std::string, Path> sets_;
};

// Returns the folder's files sorted by name, without hidden files.
std::vector<Path> files_in(const Path& folder);

// Returns `chosen` after checking that each of those classes occurs in the records. If `chosen` is
// empty, it returns all classes that occur.
std::vector<std::string> classes_among(const std::vector<ImageRecord>& records,
                                       const std::vector<std::string>& chosen);

}  // namespace recipes::detect
