#include "train/optim/optimizer_options.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "core/graph/names.h"

namespace abreast::engine {
namespace {

// "CosineDecay(decay_steps=1000, alpha=0.1)", as Python would call it.
Json parse_schedule(const std::string& text, double learning_rate, int64_t total_steps) {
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
      (name == "CosineDecay" || name == "PolynomialDecay") && total_steps > 0 &&
      warm_up.is_number()) {
    config.emplace("decay_steps", std::max<int64_t>(1, total_steps - warm_up.get<int64_t>()));
  }
  if (name != "PiecewiseConstantDecay") config.emplace("initial_learning_rate", learning_rate);
  return {{"module", "keras.optimizers.schedules"},
          {"class_name", name},
          {"config", config},
          {"registered_name", nullptr}};
}

Settings with_rate_and_clipping(Settings optimizer, const ModelConfig& config) {
  if (config.learning_rate)
    optimizer = with_option(optimizer, "learning_rate", *config.learning_rate);
  if (!config.clipping) return optimizer;
  for (const char* key : {"clipvalue", "clipnorm", "global_clipnorm"})
    optimizer = with_option(optimizer, key, nullptr);
  return with_option(optimizer, config.clipping->first, config.clipping->second);
}

OptimizerSpec spec_of(std::shared_ptr<const UserOptimizer> user, const ModelConfig& config,
                      int64_t total_steps) {
  if (config.optimizer || config.learning_rate)
    throw bad_input("--optimizer and --learning-rate do not go with an optimizer of your own");
  Settings settings = with_rate_and_clipping({"its own optimizer", "optimizer"}, config);
  if (config.schedule) {
    settings = with_option(settings, "learning_rate",
                           parse_schedule(*config.schedule, user->learning_rate, total_steps));
  }
  OptimizerSpec spec = read_rate_and_clipping(settings, user->learning_rate);
  spec.class_name = settings.class_name();
  spec.user = std::move(user);
  return spec;
}

}  // namespace

Settings with_option(const Settings& optimizer, const std::string& key, const Json& value) {
  return {optimizer.with(key, value), "optimizer"};
}

Settings apply_optimizer_options(Settings optimizer, const ModelConfig& config,
                                 int64_t total_steps) {
  optimizer = with_rate_and_clipping(std::move(optimizer), config);
  if (!config.schedule) return optimizer;
  const double rate = read_optimizer(optimizer).learning_rate;
  return with_option(optimizer, "learning_rate",
                     parse_schedule(*config.schedule, rate, total_steps));
}

OptimizerSpec choose_optimizer(const ModelConfig& config, std::shared_ptr<const UserOptimizer> user,
                               int64_t total_steps) {
  const auto by_name = [&] {
    const Settings named(config.optimizer.value_or(kDefaultOptimizer), "optimizer");
    return read_optimizer(apply_optimizer_options(named, config, total_steps));
  };
  OptimizerSpec spec = user ? spec_of(std::move(user), config, total_steps) : by_name();
  spec.larc = config.larc;
  return spec;
}

}  // namespace abreast::engine
