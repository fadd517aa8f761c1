#pragma once

// Matches --loss, --loss-weights and --metrics with a model's outputs.

#include <optional>

#include "train/loss/head.h"
#include "train/model/architecture.h"

namespace abreast::engine {

// For each output, the one of an option's values that is meant for it, if any is.
std::vector<std::optional<std::string>> value_by_output(std::string_view option,
                                                        const std::vector<std::string>& values,
                                                        const std::vector<ModelOutput>& outputs);

std::vector<std::vector<std::string>> metrics_by_output(const std::vector<std::string>& metrics,
                                                        const std::vector<ModelOutput>& outputs);

// Finds an output by its name, or else by its layer's. `user` is the setting that names it.
size_t output_index(const std::vector<ModelOutput>& outputs, const std::string& name,
                    std::string_view user);

double parse_loss_weight(const std::string& text);

// A head for each output to which the options give a loss or a metric.
std::vector<HeadSpec> heads_from_options(const ModelConfig& config,
                                         const std::vector<ModelOutput>& outputs);

}  // namespace abreast::engine
