#include "worker/model_job.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "worker/checkpointing.h"
#include "worker/feeding.h"
#include "worker/fitting.h"
#include "worker/link_test.h"
#include "worker/origin.h"
#include "worker/own_feeding.h"
#include "worker/planning.h"
#include "worker/predictions.h"
#include "worker/replica_check.h"

namespace abreast {
namespace {

class ModelJob {
 public:
  // All that can be refused is refused here, before any time goes in measuring.
  ModelJob(Job job, Worker& worker, const OwnCode& own)
      : job_(std::move(job)), worker_(worker), own_(own) {
    take_own_data();
    open_model();
    Feeder feeder(architecture(), job_.files.classes, worker.journal);
    if (job_.task != Task::predict) compile(feeder);
    open_data(feeder);
    if (optimizer_) check_training();
  }

  std::optional<Descriptor> run() {
    Decision decision =
        decide(job_, subject_of(origin_->model, objective(), optimizer_ ? &*optimizer_ : nullptr),
               worker_);
    add_notes(decision.message);
    if (!tell_plan(job_, decision, worker_)) return Descriptor();

    ModelPart model(decision.graph, decision.stored.plan, worker_, optimizer_.has_value());
    if (job_.position.steps == 0) origin_->load_weights(model);
    // Each task of a program has built its model apart.
    if (job_.has_own_code || spans_scripts()) model.agree_on_weights();
    if (origin_->model.adopt) origin_->model.adopt(model.store());
    Loops loops(model, decision.stored.devices);
    if (job_.task == Task::train) return train(loops);
    if (job_.task == Task::evaluate) {
      loops.evaluate(*data_, *objective_);
    } else if (own_.takes_outputs) {
      loops.show(*data_);
    } else {
      loops.predict(*data_, samples_, job_.files.predictions);
    }
    return Descriptor();
  }

 private:
  keras::Architecture& architecture() const { return origin_->model.architecture; }
  const Objective* objective() const { return objective_ ? &*objective_ : nullptr; }

  bool spans_scripts() const {
    return job_.reviews != Reviews::none &&
           job_.roster.posts.back().task != job_.roster.posts.front().task;
  }

  int64_t run_steps() const {
    if (data_ && data_->batch) return job_.last_step(data_->batches);
    int64_t samples = 1;  // a plan needs no data
    if (data_ || job_.files.data)
      samples = count_of(data_ ? data_->samples : job_.files.data->samples);
    return job_.last_step(divide_up(samples, job_.planning.request.batch_size));
  }

  void take_own_data() {
    data_ = own_.data;
    validation_ = own_.validation;
    if (!data_) {
      if (own_.model && !job_.files.data)
        throw bad_input("a model that is code needs data, to show its shapes");
      if (own_.model) example_ = example_of(*job_.files.data);
      return;
    }
    if (job_.validation_split) validation_ = split_off(*data_, *job_.validation_split);
    example_ = data_->example();
    take_batch_size(
        job_, data_->batch ? example_.inputs.front().size(0) : job_.planning.request.batch_size);
  }

  void open_model() {
    if (own_.model) {
      origin_ = own_origin(job_, own_.model(example_));
      name_inputs(job_.files.data, architecture());
    } else {
      std::vector<keras::InputData> inputs = describe_inputs(example_);
      if (job_.files.data) inputs = describe_inputs(*job_.files.data);
      origin_ = keras_origin(job_, inputs, own_.custom ? &*own_.custom : nullptr);
    }
    apply_overrides(architecture(), job_.overrides);
    if (job_.task == Task::predict && architecture().outputs.size() > 1 &&
        !job_.packs_predictions && !own_.takes_outputs) {
      throw bad_input("{} has {} outputs, and a .npy file holds one", origin_->model.name,
                      architecture().outputs.size())
          .with_hint("give --out a name that ends in .npz");
    }
  }

  void compile(const Feeder& feeder) {
    std::vector<keras::Output> outputs = architecture().outputs;
    const bool has_own_loss = !own_.scores.empty();
    if (has_own_loss) outputs.resize(1);  // which the metrics go by
    job_.overrides.run_steps = run_steps();
    compilation_.emplace(origin_->archive, outputs, overrides_for(job_, own_));
    std::vector<HeadSpec> heads =
        compilation_->heads(own_.custom ? &*own_.custom : nullptr, has_own_loss);
    if (job_.files.data && !has_own_loss) {
      feeder.describe_labels(*job_.files.data, heads);
    } else if (data_ || has_own_loss) {
      describe_labels(example_, heads);
    }
    for (HeadSpec& head : heads)
      head.gives_logits = gives_logits(origin_->model, head.output.value);
    if (has_own_loss) {
      objective_.emplace(architecture().graph, heads, own_.scores, example_.targets.labels);
    } else {
      objective_.emplace(architecture().graph, heads, architecture().penalties);
    }
    if (job_.task == Task::evaluate) return;
    optimizer_ = compilation_->optimizer_spec();
    if (job_.overrides.shows_gradient_norm) objective_->show_gradient_norm();
    optimizer_->own = own_.optimizer;
    optimizer_->run_gradient_hooks = origin_->model.run_gradient_hooks;
    if (own_.optimizer) optimizer_->class_name = "its own optimizer";
  }

  void open_data(Feeder& feeder) {
    for (std::optional<Source>* source : {&data_, &validation_}) {
      if (*source) conform(**source, architecture().graph, objective());
    }
    Dataset files;
    if (job_.files.data) files = feeder.open(*job_.files.data, objective(), "--");
    if (job_.files.validation)
      validation_ = source_of(feeder.open(*job_.files.validation, objective(), "--val-"));
    if (!job_.class_weights.empty()) {
      if (objective_->has_own_loss())
        throw bad_input("--class-weight needs a loss that is given by name");
      if (data_ && job_.class_weights.front() == "balanced")
        throw bad_input("--class-weight balanced needs the labels as an array");
      const std::vector<double> weights =
          feeder.class_weights(job_.class_weights, files, *objective_);
      objective_->head(0).set_class_weights(weights);
    }
    if (job_.files.data) data_ = source_of(std::move(files));
    classes_ = feeder.classes_in_use();
    if (data_) samples_ = count_of(data_->samples);
    if (job_.task == Task::predict && data_->batch)
      samples_ = count_samples(*data_, worker_.journal);
  }

  void check_training() {
    const std::vector<bool> learns = architecture().graph.values_needing_gradients();
    if (std::ranges::none_of(architecture().graph.outputs,
                             [&](ValueId output) { return learns[output]; })) {
      throw bad_input("{} has no trainable weights", origin_->model.name);
    }
    if (job_.steps_between_validations > 0 && data_ && !validation_)
      throw bad_input("--validate-every needs data to validate on");
    if (job_.monitoring.is_on() && data_)
      monitored(job_.monitoring, *objective_, validation_.has_value());
    if (job_.monitoring.plateau_patience && optimizer_->schedule) {
      throw bad_input("--reduce-on-plateau cannot change a rate that follows a schedule")
          .with_hint("give a constant one with --learning-rate");
    }
    origin_->check_training(*compilation_, *optimizer_);
  }

  std::string headline() const {
    const auto amount = [](const Source& source) {
      return source.batch ? fmt::format("{} batches", format_count(source.batches))
                          : format_count(count_of(source.samples));
    };
    std::string line = fmt::format("{}: {}", origin_->model.name,
                                   format_count(architecture().graph.weight_count(), "weight"));
    for (const Precision half : {Precision::bf16, Precision::fp16}) {
      if (std::ranges::count(architecture().graph.nodes, half, &Node::precision) > 0)
        line += fmt::format(", in {}", precision_name(half));
    }
    if (optimizer_) {
      const auto& heads = objective_->heads();
      std::string loss = format_count(std::ssize(heads), "output");
      if (objective_->has_own_loss()) {
        loss = own_.scores.front().name;
      } else if (heads.size() == 1) {
        loss = heads[0].loss()->name;
      }
      line += fmt::format("; {} {} {:.3g} on {}", optimizer_->class_name,
                          optimizer_->schedule ? "scheduled from" : "at", optimizer_->learning_rate,
                          loss);
    }
    if (data_) line += "; " + (data_->batch ? amount(*data_) : format_count(samples_, "sample"));
    if (validation_) line += fmt::format(" and {} for validation", amount(*validation_));
    return line;
  }

  void add_notes(Planned& message) const {
    std::vector<std::string> lines{headline()};
    lines.insert(lines.end(), job_.files.notes.begin(), job_.files.notes.end());
    lines.insert(lines.end(), origin_->notes.begin(), origin_->notes.end());
    if (!classes_.empty()) lines.push_back("classes: " + list_some(classes_));
    message.summary.insert(message.summary.begin(), lines.begin(), lines.end());
    for (const std::string& warning : origin_->warnings)
      message.events.push_back({"warning", "", 0, warning});
    if (!classes_.empty()) message.classes_json = classes_text(classes_);
    // The profile is of the longest samples.
    const double fullness = data_ ? mean_fullness(*data_, architecture().graph) : 1;
    message.predicted_samples_per_second /= fullness;
    message.layout.single_samples_per_second /= fullness;
    if (job_.task != Task::predict) return;
    const std::vector<Range> places = prediction_places(architecture().graph, samples_);
    for (size_t i = 0; i < places.size(); ++i)
      message.predictions.emplace_back(architecture().outputs[i].name, places[i]);
  }

  std::optional<Descriptor> train(Loops& loops) {
    Optimizer optimizer(*optimizer_, loops.model().store());
    if (job_.position.steps == 0) origin_->load_optimizer(loops.model(), optimizer);
    const auto save = [&](int descriptor) {
      return origin_->save(loops.model(), optimizer, *compilation_, descriptor);
    };
    const CallbackAccess access{
        [&](int descriptor) {
          return origin_->save_for_callbacks(loops.model(), optimizer, *compilation_, descriptor);
        },
        [&](int descriptor) { origin_->load_from_callbacks(loops.model(), optimizer, descriptor); },
        [&](const std::string& options) {
          compilation_->amend_optimizer(options);
          optimizer.amend(compilation_->optimizer_spec());
        },
        own_.objects};
    const auto check = [&] { check_replicas(loops.model(), job_, origin_->model); };
    if (!fit(job_, {loops, *data_, validation_ ? &*validation_ : nullptr, *objective_, optimizer,
                    save, access, check}))
      return std::nullopt;
    Descriptor weights = hand_over(worker_, {}, save);
    if (spans_scripts()) spread_file(job_, worker_, weights.get());
    return weights;
  }

  Job job_;
  Worker& worker_;
  const OwnCode& own_;
  Portion example_;  // unless the model and the data are both in files
  std::unique_ptr<Origin> origin_;
  std::optional<keras::Compilation> compilation_;
  std::optional<Objective> objective_;
  std::optional<OptimizerSpec> optimizer_;
  std::optional<Source> data_;
  std::optional<Source> validation_;
  int64_t samples_ = 0;
  ClassList classes_;
};

}  // namespace

void run_job(const Job& job, Worker& worker) {
  if (job.task == Task::test_links) {
    sweep_links(job, worker);
  } else {
    run_own_job(job, worker, {});
  }
}

std::optional<Descriptor> run_own_job(const Job& job, Worker& worker, const OwnCode& own) try {
  worker.journal.enter(Phase::setting_up, "reading the model");
  return ModelJob(job, worker, own).run();
} catch (const Json::exception& error) {
  throw bad_input("{} does not describe a Keras model: {}", job.files.model.name,
                  json_problem(error.what()));
}

}  // namespace abreast
