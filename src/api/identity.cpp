#include "api/identity.h"

#include "base/digest.h"
#include "base/text.h"

namespace abreast {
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

std::string fingerprint(const keras::ModelSource& model) {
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
  add(facts, "--learning-rate", job.overrides.learning_rate);
  add(facts, "--schedule", job.overrides.schedule);
  add(facts, "the clipping", job.overrides.clipping);
  if (job.overrides.precision) facts["--precision"] = precision_name(*job.overrides.precision);
  if (job.overrides.has_half_gradients) facts["--half-gradients"] = "given";
  if (job.overrides.larc > 0) facts["--larc"] = fmt::format("{}", job.overrides.larc);
}

}  // namespace

// Checkpoints store these words, so none may change.
Facts run_facts(const Options& options, const Job& job, const Files& files) {
  const PlanRequest& request = job.planning.request;
  Facts facts{{"the model", fingerprint(files.model)},
              {"--batch-size", std::to_string(request.batch_size)},
              {"--seed", std::to_string(job.seed)},
              {"--batch-norm", request.batch_norm == BatchNorm::global ? "global" : "local"}};
  if (files.data) add(facts, "--", *files.data);
  if (options.validation.is_given()) add(facts, "--val-", *files.validation);
  if (files.donor) facts["--weights"] = fingerprint(*files.donor);
  if (!files.classes.empty())
    facts["the class list"] = digest(fmt::format("{}", files.classes)).substr(0, kShownDigits);
  if (job.steps_between_validations > 0)
    facts["--validate-every"] = std::to_string(job.steps_between_validations);
  if (!job.monitoring.score.empty()) facts["--monitor"] = job.monitoring.score;
  if (job.monitoring.keeps_best) facts["--keep-best"] = "given";
  if (job.monitoring.plateau_patience)
    facts["--reduce-on-plateau"] = std::to_string(*job.monitoring.plateau_patience);
  add(facts, "--channel", options.channel);
  add(facts, "--class-weight", job.class_weights);
  add(facts, "--freeze", job.overrides.frozen);
  add(facts, "--loss-weights", job.overrides.loss_weights);
  if (job.overrides.shows_gradient_norm) facts["--show-gradient-norm"] = "given";
  if (!job.shuffle) facts["--no-shuffle"] = "given";
  add(facts, "--validation-split", options.validation_split);
  add(facts, "--optimizer", job.overrides.optimizer);
  add(facts, "--loss", job.overrides.losses);
  if (const auto& metrics = job.overrides.metrics) {
    facts["--metrics"] = metrics->empty() ? "none" : fmt::format("{}", fmt::join(*metrics, ","));
  }
  for (const auto& [name, fact] : options.own.facts) facts[name] = fact;
  return facts;
}

RunDetails run_details(const Options& options, const Job& job) {
  RunDetails details = options.own.details;
  add_tuning(details.tuning, job);
  // A program with a loop of its own says nothing of its length.
  if (options.epochs || options.steps || !options.own.is_program) {
    details.length =
        fmt::format("{} epochs, {} steps", options.epochs.value_or(0), options.steps.value_or(0));
  }
  return details;
}

Facts job_facts(Facts facts, const Options& options, const Job& job, int tasks) {
  constexpr std::array kCommands{"train", "evaluate", "predict", "plan", "doctor"};
  facts["Abreast's version"] = ABREAST_VERSION;
  facts["the command"] = kCommands.at(static_cast<size_t>(job.task));
  facts["the number of tasks"] = std::to_string(tasks);
  add(facts, "--epochs", options.epochs);
  add(facts, "--steps", options.steps);
  add_tuning(facts, job);
  add(facts, "--early-stopping", job.monitoring.stop_patience);
  add(facts, "--min-delta", job.monitoring.min_delta);
  add(facts, "--plateau-factor", job.monitoring.plateau_factor);
  add(facts, "--min-learning-rate", job.monitoring.least_rate);
  if (job.save_format == keras::SaveFormat::h5) facts["--save-format"] = "h5";
  add(facts, "--micro-batches", options.micro_batches);
  add(facts, "--min-hosts", options.min_hosts);
  add(facts, "--timeout", in_seconds(options.deadlines.timeout));
  facts["--max-restarts"] = std::to_string(options.max_restarts);
  add(facts, "--checkpoint-every", in_seconds(options.checkpoint_interval));
  if (options.checkpoint_steps > 0) {
    facts["--checkpoint-every"] = format_count(options.checkpoint_steps, "step");
  }
  if (options.even_shares) facts["--shares"] = "even";
  if (!options.shares.empty())
    facts["--shares"] = fmt::format("{}", fmt::join(options.shares, ","));
  for (const auto& [layers, device] : options.place) {
    facts["--place"] += fmt::format("'{}={}'", layers, device);
  }
  if (job.planning.plan) facts["--plan"] = digest(job.planning.plan->text).substr(0, kShownDigits);
  if (options.transport) facts["--transport"] = transport_name(*options.transport);
  if (options.overwrite) facts["--overwrite"] = "given";
  if (options.forget_links) facts["--forget-links"] = "given";
  return facts;
}

}  // namespace abreast
