#include "train/data/job_data.h"

#include "base/text.h"
#include "train/data/conform.h"
#include "train/data/dataset_builder.h"

namespace abreast::engine {

JobData::JobData(Job& job, UserData user, Heartbeat& heartbeat)
    : job_(job),
      heartbeat_(heartbeat),
      training_(std::move(user.training)),
      validation_(std::move(user.validation)) {
  if (!training_) return;
  if (job.data.validation_split) validation_ = split_off(*training_, *job.data.validation_split);
  example_ = training_->example();
  job.settle_batch_size(training_->batch ? example_->inputs.front().size(0) : job.batch_size());
}

const Batch& JobData::example() const {
  if (example_) return *example_;
  if (!job_.files.data) throw bad_input("a model that is code needs data, to show its shapes");
  return example_.emplace(example_of(*job_.files.data));
}

std::vector<InputData> JobData::inputs() const {
  return job_.files.data ? describe_inputs(*job_.files.data)
                         : describe_inputs(example_.value_or(Batch()));
}

int64_t JobData::total_steps() const {
  if (training_ && training_->batch) return job_.training.last_step(training_->batches);
  int64_t samples = 1;
  if (training_ || job_.files.data)
    samples = count_of(training_ ? training_->samples : job_.files.data->samples);
  return job_.training.last_step(divide_up(samples, job_.batch_size()));
}

void JobData::describe_labels(ModelSpec& model) const {
  if (job_.task == Task::predict) return;
  const bool has_user_loss = model.has_user_loss();
  if (job_.files.data && !has_user_loss) {
    DatasetBuilder(model.architecture, {}, heartbeat_)
        .describe_labels(*job_.files.data, model.heads);
  } else if (training_ || has_user_loss) {
    engine::describe_labels(example(), model.heads);
  }
}

void JobData::open(const Architecture& architecture, Objective* objective) {
  for (std::optional<Source>* source : {&training_, &validation_}) {
    if (*source) conform(**source, architecture.graph, objective);
  }
  DatasetBuilder builder(architecture, job_.files.classes, heartbeat_);
  Dataset files;
  if (job_.files.data) files = builder.open(*job_.files.data, objective, "--");
  if (job_.files.validation)
    validation_ = source_of(builder.open(*job_.files.validation, objective, "--val-"));
  if (const std::vector<std::string>& given = job_.model.class_weights; !given.empty()) {
    if (objective->has_user_loss())
      throw bad_input("--class-weight needs a loss that is given by name");
    if (training_ && given.front() == "balanced")
      throw bad_input("--class-weight balanced needs the labels as an array");
    objective->head(0).set_class_weights(builder.class_weights(given, files, *objective));
  }
  if (job_.files.data) training_ = source_of(std::move(files));
  classes_ = builder.classes_in_use();
  if (training_) samples_ = count_of(training_->samples);
  if (job_.task == Task::predict && training_->batch)
    samples_ = count_samples(*training_, heartbeat_);
}

std::string JobData::describe() const {
  const auto amount = [](const Source& source) {
    return source.batch ? fmt::format("{} batches", format_count(source.batches))
                        : format_count(count_of(source.samples));
  };
  std::string text;
  if (training_) text = training_->batch ? amount(*training_) : format_count(samples_, "sample");
  if (validation_) text += fmt::format(" and {} for validation", amount(*validation_));
  return text;
}

}  // namespace abreast::engine
