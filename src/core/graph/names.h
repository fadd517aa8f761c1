#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// How options name a model's layers, inputs and outputs. `option` is for errors.
namespace abreast::engine {

// `list` has names, ranges such as d0..d3, and globs, with commas between them. The layers of a
// nested model are called "model/layer", or "module.layer" in PyTorch, and its own name stands for
// them all.
std::vector<std::string> select_layers(std::string_view option, const std::string& list,
                                       const std::vector<std::string>& layers);

// For each of `ports`, which of the option's values is meant for it, if any. The values' `keys` are
// the ports' names, or are all empty, and then go by order. `noun` is "input" or "output".
std::vector<std::optional<size_t>> match_ports(std::string_view option, std::string_view noun,
                                               const std::vector<std::string>& keys,
                                               const std::vector<std::string>& ports);

// The same, where each port needs a value.
std::vector<size_t> match_all_ports(std::string_view option, std::string_view noun,
                                    const std::vector<std::string>& keys,
                                    const std::vector<std::string>& ports);

// "name=value" as both; anything else as a value with no key.
std::pair<std::string, std::string> split_key(const std::string& text);

}  // namespace abreast::engine
