#pragma once

#include "data/classes.h"
#include "data/dataset.h"
#include "health/journal.h"
#include "keras/architecture.h"
#include "worker/job.h"

namespace abreast {

std::vector<keras::InputData> describe_inputs(const DataSource& source);

// Matches the user's files with a model's inputs and heads, and checks every label and index in
// them.
class Feeder {
 public:
  // `classes` is the list that the user gave or that came with the model, if any.
  Feeder(const keras::Architecture& architecture, ClassList classes, Journal& journal)
      : architecture_(architecture), classes_(std::move(classes)), journal_(journal) {}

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
  void open_own_labels(const DataSource& source, const Objective& objective, Dataset& data) const;
  Feed open_labels(const SeriesSource& source, const Head& head);
  template <typename Check>
  void check_samples(const Feed& feed, const Samples& samples, const Check& check) const;

  const keras::Architecture& architecture_;
  ClassList classes_;
  bool has_seen_labels_ = false;
  bool has_coded_ = false;
  Journal& journal_;
};

}  // namespace abreast
