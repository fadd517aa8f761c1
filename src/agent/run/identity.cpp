#include "agent/run/identity.h"

#include "base/digest.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr size_t kShownDigits = 16;

std::string fingerprint(const ArraySource& array) {
  const std::string values = digest_file(array.descriptor, array.name, array.offset);
  const std::string all =
      fmt::format("{} {} {}", values, array.type.big_endian, array.column_major);
  return fmt::format("{} {} with fingerprint {}", array.type.name(), format_shape(array.shape),
                     digest(all).substr(0, kShownDigits));
}

std::string fingerprint(const std::vector<SeriesSource>& list) {
  std::vector<std::string> parts;
  for (const SeriesSource& series : list) {
    if (!series.key.empty()) parts.push_back(series.key);
    parts.insert(parts.end(), series.texts.begin(), series.texts.end());
    // A table's files follow each other in one, so the first part's fingerprint covers them all.
    int descriptor = -1;
    for (const ArraySource& part : series.parts) {
      const bool is_new = std::exchange(descriptor, part.descriptor) != part.descriptor;
      parts.push_back(is_new ? fingerprint(part) : format_shape(part.shape));
    }
  }
  if (parts.size() == 1) return parts.front();
  return fmt::format("{} with fingerprint {}", format_count(list.front().samples(), "sample"),
                     digest(fmt::format("{}", parts)).substr(0, kShownDigits));
}

void add(Facts& facts, const std::string& prefix, const DataSource& data) {
  facts[prefix + "x"] = fingerprint(data.inputs);
  if (!data.labels.empty()) facts[prefix + "y"] = fingerprint(data.labels);
  if (!data.weights.empty()) facts[prefix + "sample-weight"] = fingerprint(data.weights);
}

void add(Facts& facts, const std::string& name, const std::vector<std::string>& list) {
  if (!list.empty()) facts[name] = fmt::format("{}", fmt::join(list, ","));
}

std::string fingerprint(const ModelFile& model) {
  const std::string weights = model.weights < 0 ? "" : digest_file(model.weights, model.name);
  return "one with fingerprint " + digest(model.config + weights).substr(0, kShownDigits);
}

template <typename T>
void add(Facts& facts, const std::string& name, const std::optional<T>& value) {
  if (value) facts[name] = fmt::format("{}", *value);
}

std::optional<double> in_seconds(std::optional<Seconds> time) {
  return time ? std::optional(time->count()) : std::nullopt;
}

void add_tuning(Facts& facts, const Job& job) {
  add(facts, "--learning-rate", job.model.learning_rate);
  add(facts, "--schedule", job.model.schedule);
  add(facts, "the clipping", job.model.clipping);
  if (job.model.precision) facts["--precision"] = precision_name(*job.model.precision);
  if (job.model.has_half_gradients) facts["--half-gradients"] = "given";
  if (job.model.larc > 0) facts["--larc"] = fmt::format("{}", job.model.larc);
}

}  // namespace

// Checkpoints store these names and values, so none may change.
Facts run_facts(const Options& options, const Files& files) {
  const Job& job = options.job;
  Facts facts{{"the model", fingerprint(files.model)},
              {"--batch-size", std::to_string(job.batch_size())},
              {"--seed", std::to_string(job.training.seed)},
              {"--batch-norm", job.devices.batch_norm == BatchNorm::local ? "local" : "global"}};
  if (files.data) add(facts, "--", *files.data);
  if (options.validation.is_given()) add(facts, "--val-", *files.validation);
  if (files.pretrained) facts["--weights"] = fingerprint(*files.pretrained);
  if (!files.classes.empty())
    facts["the class list"] = digest(fmt::format("{}", files.classes)).substr(0, kShownDigits);
  if (job.training.validation_interval > 0)
    facts["--validate-every"] = std::to_string(job.training.validation_interval);
  if (job.training.validation_epochs > 1)
    facts["--validation-freq"] = std::to_string(job.training.validation_epochs);
  if (const auto steps = job.training.steps_per_epoch)
    facts["--steps-per-epoch"] = std::to_string(*steps);
  if (const auto steps = job.training.validation_steps)
    facts["--validation-steps"] = std::to_string(*steps);
  if (job.training.initial_epoch > 0)
    facts["--initial-epoch"] = std::to_string(job.training.initial_epoch);
  if (!job.training.monitoring.score.empty()) facts["--monitor"] = job.training.monitoring.score;
  if (job.training.monitoring.keeps_best) facts["--keep-best"] = "given";
  if (job.training.monitoring.plateau_patience)
    facts["--reduce-on-plateau"] = std::to_string(*job.training.monitoring.plateau_patience);
  add(facts, "--channel", options.channel);
  add(facts, "--class-weight", job.model.class_weights);
  add(facts, "--freeze", job.model.frozen);
  add(facts, "--loss-weights", job.model.loss_weights);
  if (job.model.shows_gradient_norm) facts["--show-gradient-norm"] = "given";
  if (!job.data.shuffle) facts["--no-shuffle"] = "given";
  add(facts, "--validation-split", job.data.validation_split);
  add(facts, "--optimizer", job.model.optimizer);
  add(facts, "--loss", job.model.losses);
  if (const auto& metrics = job.model.metrics) {
    facts["--metrics"] = metrics->empty() ? "none" : fmt::format("{}", fmt::join(*metrics, ","));
  }
  for (const auto& [name, fact] : options.user.facts) facts[name] = fact;
  return facts;
}

RunDetails run_details(const Options& options) {
  const Job& job = options.job;
  RunDetails details = options.user.details;
  add_tuning(details.tuning, job);
  // A program with a loop of its own says nothing of its length.
  if (job.training.epochs || job.training.steps || !options.user.is_program) {
    details.length = fmt::format("{} epochs, {} steps", job.training.epochs.value_or(0),
                                 job.training.steps.value_or(0));
  }
  return details;
}

Facts job_facts(Facts facts, const Job& job, int tasks) {
  constexpr std::array kCommands{"train", "evaluate", "predict", "plan", "doctor"};
  facts["Abreast's version"] = ABREAST_VERSION;
  facts["the command"] = kCommands.at(static_cast<size_t>(job.task));
  facts["the number of tasks"] = std::to_string(tasks);
  add(facts, "--epochs", job.training.epochs);
  add(facts, "--steps", job.training.steps);
  add_tuning(facts, job);
  add(facts, "--early-stopping", job.training.monitoring.stop_patience);
  add(facts, "--min-delta", job.training.monitoring.min_delta);
  add(facts, "--plateau-factor", job.training.monitoring.plateau_factor);
  add(facts, "--min-learning-rate", job.training.monitoring.least_rate);
  if (job.model.save_format == SaveFormat::h5) facts["--save-format"] = "h5";
  add(facts, "--micro-batches", job.devices.micro_batches);
  add(facts, "--min-hosts", job.recovery.min_hosts);
  add(facts, "--timeout", in_seconds(job.recovery.deadlines.timeout));
  facts["--max-restarts"] = std::to_string(job.recovery.max_restarts);
  add(facts, "--checkpoint-every", in_seconds(job.recovery.checkpoint_interval));
  if (job.recovery.checkpoint_steps > 0) {
    facts["--checkpoint-every"] = format_count(job.recovery.checkpoint_steps, "step");
  }
  if (job.devices.even_shares) facts["--shares"] = "even";
  if (!job.devices.shares.empty())
    facts["--shares"] = fmt::format("{}", fmt::join(job.devices.shares, ","));
  for (const auto& [layers, device] : job.devices.placement) {
    facts["--place"] += fmt::format("'{}={}'", layers, device);
  }
  if (job.devices.plan) facts["--plan"] = digest(job.devices.plan->text).substr(0, kShownDigits);
  if (job.devices.transport) facts["--transport"] = transport_name(*job.devices.transport);
  if (job.recovery.overwrite) facts["--overwrite"] = "given";
  if (job.recovery.forget_links) facts["--forget-links"] = "given";
  return facts;
}

}  // namespace abreast::engine
