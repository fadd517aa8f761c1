#include "frontends/keras/compilation.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "frontends/keras/config.h"
#include "train/model/output_options.h"
#include "train/optim/optimizer_options.h"

namespace abreast::engine::keras {
namespace {

bool is_container(const Json& value) {
  return value.is_structured() && !value.contains("class_name");
}

std::vector<Json> flattened(const Json& wrapped) {
  const Json& value = unwrapped(wrapped);
  if (value.is_null()) return {};
  if (!is_container(value)) return std::vector<Json>(1, value);
  std::vector<Json> items;
  for (const Json& item : value) std::ranges::move(flattened(item), std::back_inserter(items));
  return items;
}

constexpr const char* kCode = "(code)";

// Losses and metrics that are code keep their name and reduction, and carry the rest as text.
std::vector<Json> readable(std::vector<Json> objects, const CustomCode* custom) {
  for (Json& object : objects) {
    if (custom == nullptr || !custom->takes(to_line(object))) continue;
    const Json& given = object.at("config");
    Json options{{"name", given.is_string() ? given : given.at("name")},
                 {"record", to_line(object)}};
    if (given.contains("reduction")) options["reduction"] = given["reduction"];
    object = {{"class_name", kCode}, {"config", options}};
  }
  return objects;
}

UserCriteria criteria_of(const CustomCode& custom) {
  return [&custom](Settings settings) -> std::optional<Criterion> {
    if (settings.class_name() != kCode) return std::nullopt;
    return custom.criterion(settings.text("record", ""));
  };
}

StatefulMetrics stateful_metrics_of(const CustomCode& custom) {
  return [&custom](Settings settings) -> std::optional<MetricRule> {
    if (settings.class_name() != kCode) return std::nullopt;
    return custom.stateful_metric(settings.text("record", ""));
  };
}

}  // namespace

Compilation::Compilation(const Archive& archive, std::vector<ModelOutput> outputs,
                         const ModelConfig& config, const CustomCode* custom, int64_t total_steps)
    : archive_(archive),
      outputs_(std::move(outputs)),
      config_(config),
      custom_(custom),
      total_steps_(total_steps) {
  Json arguments = archive.config->value("compile_config", Json());
  if (!arguments.is_object()) arguments = Json::object();
  if (Json& given = arguments["optimizer"];
      given.is_object() && given.value("class_name", "").starts_with(kScaler)) {
    scaler_ = std::make_shared<const Json>(given.at("config"));
    given = scaler_->at("inner_optimizer");
  } else if (archive.config->dump().find("\"mixed_float16\"") != std::string::npos) {
    scaler_ = std::make_shared<const Json>(Json::object());  // as compile() would add one
  }
  if (config.optimizer || arguments["optimizer"].is_null()) {
    arguments["optimizer"] = config.optimizer.value_or(kDefaultOptimizer);
  }
  if (!config.losses.empty()) {
    arguments["loss"] =
        overridden(Json(arguments["loss"]), "loss", config.losses, nullptr,
                   [](const std::string& name) { return name == "none" ? Json() : Json(name); });
  }
  if (!config.loss_weights.empty()) {
    arguments["loss_weights"] =
        overridden(Json(arguments["loss_weights"]), "loss-weights", config.loss_weights, 1,
                   [](const std::string& text) { return Json(parse_loss_weight(text)); });
  }
  // Keras 2 applies a plain list of metrics to every output, and Keras 3 wants one for each.
  const auto for_every_output = [&](const Json& list) {
    return for_outputs(std::vector(outputs_.size(), list));
  };
  for (const char* key : {"metrics", "weighted_metrics"}) {
    const Json list = arguments[key];
    const bool is_plain = list.is_array() && std::ranges::none_of(list, is_container);
    if (is_plain && (archive.is_from_keras_2() || list.empty()))
      arguments[key] = for_every_output(list);
  }
  if (config.metrics) {
    const auto lists = metrics_by_output(*config.metrics, outputs_);
    arguments["metrics"] = for_outputs(std::vector<Json>(lists.begin(), lists.end()));
    arguments["weighted_metrics"] = nullptr;
  }
  arguments_ = std::make_shared<const Json>(std::move(arguments));
}

std::vector<Json> Compilation::by_output(const Json& wrapped, const char* key) const {
  const Json& value = unwrapped(wrapped);
  std::vector<Json> values(outputs_.size(), value);
  if (!is_container(value) || (outputs_.size() == 1 && value.is_array())) return values;
  if (value.is_array() && value.size() == values.size()) return value.get<std::vector<Json>>();
  if (value.is_array()) {
    throw bad_input("{} has {} for {}", key, format_count(std::ssize(value), "value"),
                    format_count(std::ssize(values), "output"));
  }
  std::ranges::fill(values, Json());
  for (const auto& [name, item] : value.items()) values[output_index(outputs_, name, key)] = item;
  return values;
}

// In the structure that the model's outputs have.
Json Compilation::for_outputs(const std::vector<Json>& values) const {
  if (values.size() == 1) return values.front();
  if (!archive_.config->at("config").value("output_layers", Json()).is_object()) return values;
  Json named = Json::object();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].is_null()) named[outputs_[i].name] = values[i];
  }
  return named;
}

// An output that the option leaves out keeps what it was compiled with, or else gets `otherwise`.
Json Compilation::overridden(const Json& compiled, const char* key,
                             const std::vector<std::string>& values, const Json& otherwise,
                             Json (*parse)(const std::string&)) const {
  const auto chosen = value_by_output(fmt::format("--{}", key), values, outputs_);
  std::vector<Json> all(outputs_.size());
  if (std::ranges::count(chosen, std::optional<std::string>()) > 0) all = by_output(compiled, key);
  for (size_t i = 0; i < all.size(); ++i) {
    if (chosen[i]) all[i] = parse(*chosen[i]);
    if (all[i].is_null()) all[i] = otherwise;
  }
  return for_outputs(all);
}

Settings Compilation::optimizer() const {
  Settings settings =
      apply_optimizer_options({arguments_->at("optimizer"), "optimizer"}, config_, total_steps_);
  const Json amended = Json::parse(amendments_);
  for (const auto& [key, value] : amended.items()) settings = with_option(settings, key, value);
  return settings;
}

void Compilation::amend_optimizer(const std::string& options) {
  Json all = Json::parse(amendments_);
  all.update(parse_json(options, "what a callback set in the optimizer"));
  amendments_ = all.dump();
}

OptimizerSpec Compilation::optimizer_spec() const {
  Settings settings = optimizer();
  const Json* rate = settings.raw("learning_rate");
  const bool is_code = custom_ != nullptr && rate != nullptr && custom_->takes(to_line(*rate));
  OptimizerSpec spec =
      read_optimizer(settings, is_code ? custom_->schedule(to_line(*rate)) : RateSchedule());
  spec.larc = config_.larc;
  if (!scaler_) return spec;
  Settings scaler(Json{{"class_name", kScaler}, {"config", *scaler_}}, "optimizer");
  scaler.allow_only("dynamic", {"true"});
  spec.first_loss_scale.factor =
      std::max(1.0, scaler.number("initial_scale", spec.first_loss_scale.factor));
  if (scaler.has("dynamic_growth_steps"))
    spec.growth_steps = scaler.positive("dynamic_growth_steps");
  return spec;
}

std::vector<HeadSpec> Compilation::heads() const {
  const auto each = [&](const char* key) { return by_output(arguments_->value(key, Json()), key); };
  const std::vector<Json> losses = each("loss");
  const std::vector<Json> weights = each("loss_weights");
  const std::vector<Json> metrics = each("metrics");
  const std::vector<Json> weighted_metrics = each("weighted_metrics");
  std::vector<HeadSpec> heads;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    HeadSpec head{outputs_.size() == 1 ? "" : outputs_[i].name, outputs_[i].masked};
    const std::vector<Json> loss = readable(flattened(losses[i]), custom_);
    const std::vector<Json> weight = flattened(weights[i]);
    if (loss.size() > 1 || weight.size() > 1 || (!weight.empty() && !weight[0].is_number())) {
      throw bad_input("{}: the output '{}' must have one loss, and one number as its weight",
                      archive_.name, outputs_[i].name);
    }
    if (!loss.empty()) head.loss.emplace(loss[0], "loss");
    if (custom_ != nullptr) {
      head.user_criteria = criteria_of(*custom_);
      head.stateful_metrics = stateful_metrics_of(*custom_);
    }
    if (!weight.empty()) head.loss_weight = weight[0];
    head.metrics = Settings::list(readable(flattened(metrics[i]), custom_), "metric");
    head.weighted_metrics =
        Settings::list(readable(flattened(weighted_metrics[i]), custom_), "metric");
    if (head.loss || !head.metrics.empty() || !head.weighted_metrics.empty())
      heads.push_back(std::move(head));
  }
  if (std::ranges::none_of(heads, [](const HeadSpec& head) { return head.loss.has_value(); })) {
    throw bad_input("{} was compiled with no loss", archive_.name)
        .with_hint("name one with --loss");
  }
  return heads;
}

Json Compilation::arguments(const OptimizerSpec& spec, SaveFormat format) const {
  Json arguments = *arguments_;
  Json& saved = arguments["optimizer"] = optimizer().with("name", optimizer().kind());
  if (Json& rate = saved["config"]["learning_rate"]; !rate.is_object()) rate = spec.learning_rate;
  saved["module"] = "keras.optimizers";
  saved["class_name"] = spec.class_name;
  saved["registered_name"] = nullptr;
  if (!scaler_ || format != SaveFormat::keras) return arguments;
  saved["config"] = {{"inner_optimizer", Json(saved)},
                     {"initial_scale", spec.first_loss_scale.factor},
                     {"dynamic_growth_steps", spec.growth_steps}};
  saved["class_name"] = kScaler;
  return arguments;
}

}  // namespace abreast::engine::keras
