#pragma once

#include "core/data/classes.h"
#include "core/job/heartbeat.h"
#include "core/job/job.h"
#include "train/data/dataset.h"
#include "train/model/architecture.h"

namespace abreast::engine {

std::vector<InputData> describe_inputs(const DataSource& source);

// Matches the user's files with a model's inputs and heads, and checks every label and index in
// them.
class DatasetBuilder {
 public:
  // `classes` is the list that the user gave or that came with the model, if any.
  DatasetBuilder(const Architecture& architecture, ClassList classes, Heartbeat& heartbeat)
      : architecture_(architecture), classes_(std::move(classes)), heartbeat_(heartbeat) {}

  // Tells each head the shape of its labels.
  void describe_labels(const DataSource& source, std::vector<HeadSpec>& heads) const;

  // The first call settles the class list, if labels need one. `prefix` begins the options' names.
  Dataset open(const DataSource& source, const Objective* objective, const std::string& prefix);

  // From --class-weight: "balanced", or "CLASS=WEIGHT" for some.
  std::vector<double> class_weights(const std::vector<std::string>& given, const Dataset& data,
                                    const Objective& objective) const;

  // Empty unless labels have been given their numbers through it.
  ClassList classes_in_use() const { return has_coded_ ? classes_ : ClassList(); }

 private:
  std::vector<std::string> names_of(const std::vector<std::string>& heads) const;
  void check_input(size_t index, const Feed& feed, const Samples& samples) const;
  std::vector<double> balanced_weights(const Dataset& data, const Head& head) const;
  void open_user_labels(const DataSource& source, const Objective& objective, Dataset& data) const;
  Feed open_labels(const SeriesSource& source, const Head& head);
  template <typename Check>
  void check_samples(const Feed& feed, const Samples& samples, const Check& check) const;

  const Architecture& architecture_;
  ClassList classes_;
  bool has_seen_labels_ = false;
  bool has_coded_ = false;
  Heartbeat& heartbeat_;
};

}  // namespace abreast::engine
