#include "train/model/output_options.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "core/graph/names.h"

namespace abreast::engine {

std::vector<std::optional<std::string>> value_by_output(std::string_view option,
                                                        const std::vector<std::string>& values,
                                                        const std::vector<ModelOutput>& outputs) {
  std::vector<std::string> keys;
  std::vector<std::string> names;
  std::ranges::transform(values, back_inserter(keys),
                         [](const auto& value) { return split_key(value).first; });
  std::ranges::transform(outputs, back_inserter(names), &ModelOutput::name);
  std::vector<std::optional<std::string>> chosen(outputs.size());
  if (values.empty()) return chosen;
  if (keys == std::vector<std::string>{""}) {
    std::ranges::fill(chosen, values.front());
    return chosen;
  }
  const auto matches = match_ports(option, "output", keys, names);
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (matches[i]) chosen[i] = split_key(values[*matches[i]]).second;
  }
  return chosen;
}

std::vector<std::vector<std::string>> metrics_by_output(const std::vector<std::string>& metrics,
                                                        const std::vector<ModelOutput>& outputs) {
  std::vector<std::vector<std::string>> lists(outputs.size());
  for (const std::string& given : metrics) {
    const auto [key, name] = split_key(given);
    if (key.empty()) {
      for (std::vector<std::string>& list : lists) list.push_back(name);
    } else {
      lists[output_index(outputs, key, "--metrics")].push_back(name);
    }
  }
  return lists;
}

size_t output_index(const std::vector<ModelOutput>& outputs, const std::string& name,
                    std::string_view user) {
  auto output = std::ranges::find(outputs, name, &ModelOutput::name);
  if (output == outputs.end()) output = std::ranges::find(outputs, name, &ModelOutput::layer);
  if (output == outputs.end())
    throw bad_input("{} is for '{}', which is no output of the model", user, name);
  return output - outputs.begin();
}

double parse_loss_weight(const std::string& text) {
  const std::optional<double> weight = parse_number<double>(text);
  if (!weight || !std::isfinite(*weight))
    throw bad_input("--loss-weights: '{}' is not a number", text);
  return *weight;
}

std::vector<HeadSpec> heads_from_options(const ModelConfig& config,
                                         const std::vector<ModelOutput>& outputs) {
  const auto losses = value_by_output("--loss", config.losses, outputs);
  const auto weights = value_by_output("--loss-weights", config.loss_weights, outputs);
  const auto metrics =
      metrics_by_output(config.metrics.value_or(std::vector<std::string>()), outputs);
  std::vector<HeadSpec> heads;
  for (size_t i = 0; i < outputs.size(); ++i) {
    HeadSpec head{.name = outputs.size() == 1 ? "" : outputs[i].name,
                  .output = outputs[i].masked,
                  .loss_weight = weights[i] ? parse_loss_weight(*weights[i]) : 1,
                  .metrics = Settings::list(metrics[i], "metric"),
                  .gives_logits = outputs[i].gives_logits};
    if (losses[i].value_or("none") != "none") head.loss.emplace(*losses[i], "loss");
    if (head.loss || !head.metrics.empty()) heads.push_back(std::move(head));
  }
  return heads;
}

}  // namespace abreast::engine
