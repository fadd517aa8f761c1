#include "train/loops/run_job.h"

#include "base/text.h"
#include "train/checkpoint/checkpoint.h"
#include "train/data/conform.h"
#include "train/loops/fit.h"
#include "train/loops/inference.h"
#include "train/loops/predictions.h"

namespace abreast::engine {
namespace {

std::string describe_loss(const ModelSpec& spec, const Objective& objective) {
  if (objective.has_user_loss()) return spec.user_metrics.front().name;
  const std::vector<Head>& heads = objective.heads();
  return heads.size() == 1 ? heads[0].loss()->name : format_count(std::ssize(heads), "output");
}

// What follows the model's name and size in the first line that the user sees.
std::string headline_details(Trainer& trainer, const JobData& data) {
  const ModelSpec& spec = trainer.spec();
  std::string line;
  for (const Precision half : {Precision::bf16, Precision::fp16}) {
    if (std::ranges::count(spec.architecture.graph.nodes, half, &Node::precision) > 0)
      line += fmt::format(", in {}", precision_name(half));
  }
  if (spec.own_step) {
    line += "; its own step";
  } else if (const std::optional<OptimizerSpec>& optimizer = spec.optimizer) {
    line += fmt::format("; {} {} {:.3g} on {}", optimizer->class_name,
                        optimizer->schedule ? "scheduled from" : "at", optimizer->learning_rate,
                        describe_loss(spec, *trainer.objective()));
  }
  return line + (data.training() ? "; " : "") + data.describe();
}

// Data that comes in batches shows their sizes only as it is read.
void check_stateful_layers(const Job& job, const Graph& graph, const JobData& data) {
  graph.check_batch_size(job.batch_size());
  for (const std::optional<Source>* source : {&data.training(), &data.validation()}) {
    if (!*source || (*source)->batch) continue;
    if (const int64_t rest = count_of((*source)->samples) % job.batch_size(); rest > 0)
      graph.check_batch_size(rest);
  }
}

PlanReport& plan(Trainer& trainer) {
  if (!trainer.spec().own_step) return trainer.plan(Trainer::Parallelism::any);
  PlanReport& report = trainer.plan(Trainer::Parallelism::data_only);
  if (report.layout.fits_one_device) return report;
  throw Error(Failure::memory, "{} does not fit each device, which a step of its own needs",
              trainer.spec().name);
}

void add_data_to_report(PlanReport& report, const Trainer& trainer, const JobData& data) {
  const Architecture& architecture = trainer.spec().architecture;
  if (!data.classes().empty()) {
    report.summary.insert(report.summary.begin(), "classes: " + list_some(data.classes()));
    report.classes_json = classes_text(data.classes());
  }
  // The profile is of the longest samples.
  const double fullness = data.training() ? mean_fullness(*data.training(), architecture.graph) : 1;
  report.predicted_samples_per_second /= fullness;
  report.layout.single_samples_per_second /= fullness;
  if (trainer.job().task != Task::predict) return;
  const std::vector<Range> places = prediction_places(architecture.graph, data.samples());
  for (size_t i = 0; i < places.size(); ++i)
    report.predictions.emplace_back(architecture.outputs[i].name, places[i]);
}

}  // namespace

std::optional<Descriptor> run_job(Job job, Worker& worker, const FrontEnd& front_end,
                                  UserData user_data, OutputSink sink) {
  // All that can be refused is refused first, before any time goes in measuring.
  worker.heartbeat.enter(Phase::setting_up, "reading the model");
  JobData data(job, std::move(user_data), worker.heartbeat);
  ModelSpec spec = front_end(job, data);
  if (const size_t outputs = spec.architecture.outputs.size();
      job.task == Task::predict && outputs > 1 && sink == OutputSink::file &&
      !job.data.packs_predictions) {
    throw bad_input("{} has {} outputs, and a .npy file holds one", spec.name, outputs)
        .with_hint("give --out a name that ends in .npz");
  }
  data.describe_labels(spec);
  Tensors example_labels = spec.has_user_loss() ? data.example().targets.labels : Tensors();
  Trainer trainer(job, worker, std::move(spec), std::move(example_labels));
  data.open(trainer.spec().architecture, trainer.objective());
  if (job.trains()) check_fit(trainer, data);
  check_stateful_layers(job, trainer.spec().architecture.graph, data);

  add_data_to_report(plan(trainer), trainer, data);
  if (!trainer.announce(headline_details(trainer, data))) return Descriptor();
  trainer.start();
  if (job.task == Task::train) {
    if (!fit(trainer, data)) return std::nullopt;
    Descriptor weights = trainer.save_result();
    if (trainer.spans_scripts()) spread_file(job, worker, weights.get());
    return weights;
  }
  if (job.task == Task::evaluate) {
    evaluate(trainer, *data.training());
  } else if (sink == OutputSink::hooks) {
    predict_to_hooks(trainer, *data.training());
  } else {
    predict_to_file(trainer, *data.training(), data.samples());
  }
  if (job.model.returns_states) {
    save_to_supervisor(worker, {.is_for_callback = true}, [&](int descriptor) {
      trainer.spec().serializer->save_states(trainer.model(), descriptor);
      return Saved();
    });
  }
  return Descriptor();
}

}  // namespace abreast::engine
