#include "keras/compilation.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "graph/names.h"
#include "model/optimizer.h"

namespace abreast::keras {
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

// "CosineDecay(decay_steps=1000, alpha=0.1)", as Python would call it.
Json parse_schedule(const std::string& text, double learning_rate, int64_t run_steps) {
  const size_t open = text.find('(');
  if (open == std::string::npos || !text.ends_with(')')) {
    throw bad_input("--schedule: expected a call such as CosineDecay(decay_steps=1000), not '{}'",
                    text);
  }
  std::string members;
  for (const std::string& piece : split(text.substr(open + 1, text.size() - open - 2), ',')) {
    const auto [key, value] = split_key(piece);
    if (!members.empty()) members += ',';
    members += key.empty() ? value : fmt::format("{}:{}", to_line(trim(key)), lowercase(value));
  }
  Json config = parse_json("{" + members + "}", "--schedule");
  const std::string name(trim(text.substr(0, open)));
  if (config.contains("warmup_steps") && !config.contains("warmup_target")) {
    config["warmup_target"] = learning_rate;
    config.emplace("initial_learning_rate", 0);
  }
  if (const Json warm_up = config.value("warmup_steps", Json(0));
      (name == "CosineDecay" || name == "PolynomialDecay") && run_steps > 0 &&
      warm_up.is_number()) {
    config.emplace("decay_steps", std::max<int64_t>(1, run_steps - warm_up.get<int64_t>()));
  }
  if (name != "PiecewiseConstantDecay") config.emplace("initial_learning_rate", learning_rate);
  return {{"module", "keras.optimizers.schedules"},
          {"class_name", name},
          {"config", config},
          {"registered_name", nullptr}};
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

OwnCriteria criteria_of(const CustomCode& custom) {
  return [&custom](Settings settings) -> std::optional<Criterion> {
    if (settings.class_name() != kCode) return std::nullopt;
    return custom.criterion(settings.text("record", ""));
  };
}

Json parse_weight(const std::string& text) {
  const std::optional<double> weight = parse_number<double>(text);
  if (!weight || !std::isfinite(*weight))
    throw bad_input("--loss-weights: '{}' is not a number", text);
  return *weight;
}

}  // namespace

Compilation::Compilation(const Archive& archive, std::vector<Output> outputs,
                         const Overrides& overrides)
    : archive_(archive), outputs_(std::move(outputs)), overrides_(overrides) {
  Json arguments = archive.config->value("compile_config", Json());
  if (!arguments.is_object()) arguments = Json::object();
  if (Json& given = arguments["optimizer"];
      given.is_object() && given.value("class_name", "").starts_with(kScaler)) {
    scaler_ = std::make_shared<const Json>(given.at("config"));
    given = scaler_->at("inner_optimizer");
  } else if (archive.config->dump().find("\"mixed_float16\"") != std::string::npos) {
    scaler_ = std::make_shared<const Json>(Json::object());  // as compile() would add one
  }
  if (overrides.optimizer || arguments["optimizer"].is_null()) {
    arguments["optimizer"] = overrides.optimizer.value_or("rmsprop");  // compile()'s default
  }
  if (!overrides.losses.empty()) {
    arguments["loss"] =
        overridden(Json(arguments["loss"]), "loss", overrides.losses,
                   [](const std::string& name) { return name == "none" ? Json() : Json(name); });
  }
  if (!overrides.loss_weights.empty()) {
    arguments["loss_weights"] = overridden(Json(arguments["loss_weights"]), "loss-weights",
                                           overrides.loss_weights, parse_weight);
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
  if (overrides.metrics) {
    arguments["metrics"] = listed_metrics(*overrides.metrics);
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
  for (const auto& [name, item] : value.items()) {
    auto output = std::ranges::find(outputs_, name, &Output::name);
    if (output == outputs_.end()) output = std::ranges::find(outputs_, name, &Output::layer);
    if (output == outputs_.end())
      throw bad_input("{} is for '{}', which is no output of the model", key, name);
    values[output - outputs_.begin()] = item;
  }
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

Json Compilation::overridden(const Json& compiled, const char* key,
                             const std::vector<std::string>& values,
                             Json (*parse)(const std::string&)) const {
  std::vector<std::string> keys;
  std::vector<std::string> names;
  std::ranges::transform(values, back_inserter(keys),
                         [](const auto& value) { return split_key(value).first; });
  std::ranges::transform(outputs_, back_inserter(names), &Output::name);
  if (keys == std::vector<std::string>{""})
    return for_outputs(std::vector(outputs_.size(), parse(values[0])));
  std::vector<Json> all = by_output(compiled, key);
  const auto matches = match_ports(fmt::format("--{}", key), "output", keys, names);
  for (size_t i = 0; i < all.size(); ++i) {
    if (matches[i]) all[i] = parse(split_key(values[*matches[i]]).second);
    if (all[i].is_null() && parse == parse_weight) all[i] = 1;
  }
  return for_outputs(all);
}

Json Compilation::listed_metrics(const std::vector<std::string>& values) const {
  std::vector<Json> lists(outputs_.size(), Json::array());
  for (const std::string& given : values) {
    const auto [key, name] = split_key(given);
    const std::vector<Json> chosen =
        key.empty() ? std::vector<Json>(lists.size(), name) : by_output({{key, name}}, "--metrics");
    for (size_t i = 0; i < lists.size(); ++i) {
      if (!chosen[i].is_null()) lists[i].push_back(chosen[i]);
    }
  }
  return for_outputs(lists);
}

Settings Compilation::optimizer() const {
  Settings settings(arguments_->at("optimizer"), "optimizer");
  const auto set = [&](const std::string& key, const Json& value) {
    settings = {settings.with(key, value), "optimizer"};
  };
  if (overrides_.learning_rate) set("learning_rate", *overrides_.learning_rate);
  if (overrides_.clipping) {
    for (const char* key : {"clipvalue", "clipnorm", "global_clipnorm"}) set(key, nullptr);
    set(overrides_.clipping->first, overrides_.clipping->second);
  }
  if (overrides_.schedule)
    set("learning_rate",
        parse_schedule(*overrides_.schedule, read_optimizer(settings).learning_rate,
                       overrides_.run_steps));
  const Json amended = Json::parse(amendments_);
  for (const auto& [key, value] : amended.items()) set(key, value);
  return settings;
}

void Compilation::amend_optimizer(const std::string& options) {
  Json all = Json::parse(amendments_);
  all.update(Json::parse(options));
  amendments_ = all.dump();
}

OptimizerSpec Compilation::optimizer_spec() const {
  OptimizerSpec spec = read_optimizer(optimizer());
  spec.larc = overrides_.larc;
  if (!scaler_) return spec;
  Settings scaler(Json{{"class_name", kScaler}, {"config", *scaler_}}, "optimizer");
  scaler.allow_only("dynamic", {"true"});
  spec.first_loss_scale.factor =
      std::max(1.0, scaler.number("initial_scale", spec.first_loss_scale.factor));
  if (scaler.has("dynamic_growth_steps"))
    spec.growth_steps = scaler.positive("dynamic_growth_steps");
  return spec;
}

std::vector<HeadSpec> Compilation::heads(const CustomCode* custom, bool has_own_loss) const {
  const auto each = [&](const char* key) { return by_output(arguments_->value(key, Json()), key); };
  const std::vector<Json> losses = each("loss");
  const std::vector<Json> weights = each("loss_weights");
  const std::vector<Json> metrics = each("metrics");
  const std::vector<Json> weighted_metrics = each("weighted_metrics");
  std::vector<HeadSpec> heads;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    HeadSpec head{outputs_.size() == 1 ? "" : outputs_[i].name, outputs_[i].flow};
    const std::vector<Json> loss = readable(flattened(losses[i]), custom);
    const std::vector<Json> weight = flattened(weights[i]);
    if (loss.size() > 1 || weight.size() > 1 || (!weight.empty() && !weight[0].is_number())) {
      throw bad_input("{}: the output '{}' must have one loss, and one number as its weight",
                      archive_.name, outputs_[i].name);
    }
    if (!loss.empty()) head.loss.emplace(loss[0], "loss");
    if (custom != nullptr) head.own = criteria_of(*custom);
    if (!weight.empty()) head.loss_weight = weight[0];
    head.metrics = Settings::list(readable(flattened(metrics[i]), custom), "metric");
    head.weighted_metrics =
        Settings::list(readable(flattened(weighted_metrics[i]), custom), "metric");
    if (head.loss || !head.metrics.empty() || !head.weighted_metrics.empty())
      heads.push_back(std::move(head));
  }
  if (!has_own_loss &&
      std::ranges::none_of(heads, [](const HeadSpec& head) { return head.loss.has_value(); })) {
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

}  // namespace abreast::keras
