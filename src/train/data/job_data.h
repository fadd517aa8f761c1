#pragma once

#include <optional>

#include "core/data/classes.h"
#include "core/job/job.h"
#include "train/data/source.h"
#include "train/model/model_spec.h"

namespace abreast::engine {

// The data sets that a program brings. Those that it leaves empty come from the job's files.
struct UserData {
  std::optional<Source> training;
  std::optional<Source> validation;
};

// A job's data, from its files or from a program. A front end may ask it for shapes at once. It
// gives samples only after open() has matched it with the model.
class JobData {
 public:
  // Settles the job's batch size, if the data is a program's.
  JobData(Job& job, UserData user, Heartbeat& heartbeat);

  // The first samples, for a model that must be run to learn its shapes.
  const Batch& example() const;
  std::vector<InputData> inputs() const;
  int64_t total_steps() const;

  // Tells each of the model's heads the shape of its labels.
  void describe_labels(ModelSpec& model) const;
  // Checks the data against the model, and sets the class weights. `objective` may be null.
  void open(const Architecture& architecture, Objective* objective);

  // Only a job that plans may have no data at all.
  const std::optional<Source>& training() const { return training_; }
  const std::optional<Source>& validation() const { return validation_; }
  int64_t samples() const { return samples_; }
  const ClassList& classes() const { return classes_; }
  // Such as "60,000 samples and 10,000 for validation".
  std::string describe() const;

 private:
  const Job& job_;
  Heartbeat& heartbeat_;
  std::optional<Source> training_;
  std::optional<Source> validation_;
  mutable std::optional<Batch> example_;  // files are read for it only if it is wanted
  int64_t samples_ = 0;
  ClassList classes_;
};

}  // namespace abreast::engine
