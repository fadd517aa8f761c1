#pragma once

#include "common/sample_filter.h"
#include "detect/boxes.h"

namespace recipes::detect {

// A picture, with its objects where they are once it is upright.
struct ImageRecord {
  std::string path;
  Size size;
  std::vector<Object> objects;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ImageRecord, path, size, objects)

// Pascal VOC's layout or labelImg's, whose sets are lists in ImageSets/Main; or ImageAI's or
// Roboflow's, whose sets are folders.
class VocDataset {
 public:
  explicit VocDataset(Path root);

  // Either is "" if there is no such set.
  std::string training_set() const { return first_of({"train", "trainval"}); }
  std::string validation_set() const;

  // The set "" is all of a folder that has no sets.
  std::vector<ImageRecord> read(const std::string& set, const SampleFilter& sample_filter) const;

 private:
  std::string first_of(std::initializer_list<const char*> names) const;

  Path root_;
  bool sets_are_folders_ = false;
  std::map<std::string, Path> sets_;
};

// By name, without the hidden ones.
std::vector<Path> files_in(const Path& folder);

// `chosen`, if all of those occur; or with none chosen, all that occur.
std::vector<std::string> classes_among(const std::vector<ImageRecord>& records,
                                       const std::vector<std::string>& chosen);

}  // namespace recipes::detect
