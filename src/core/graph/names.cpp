#include "core/graph/names.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

using Names = std::vector<std::string>;

Error unknown(std::string_view option, std::string_view noun, const std::string& name,
              const Names& known) {
  return bad_input("{}: there is no {} '{}'", option, noun, name)
      .with_hint(known.empty() ? "" : fmt::format("did you mean '{}'?", nearest(name, known)));
}

// A nested model's layers are next to each other.
std::pair<Names::const_iterator, Names::const_iterator> named(const std::string& name,
                                                              const Names& layers) {
  const auto is_it = [&](const std::string& layer) {
    return layer == name || layer.starts_with(name + '/') || layer.starts_with(name + '.');
  };
  const auto first = std::ranges::find_if(layers, is_it);
  return {first, std::find_if_not(first, layers.end(), is_it)};
}

Names select_one(std::string_view option, const std::string& item, const Names& layers) {
  if (const auto [first, end] = named(item, layers); first != end) return {first, end};
  if (const size_t dots = item.find(".."); dots != std::string::npos) {
    const auto find = [&](const std::string& name) {
      const auto found = named(std::string(trim(name)), layers);
      if (found.first == found.second) throw unknown(option, "layer", name, layers);
      return found;
    };
    const auto first = find(item.substr(0, dots)).first;
    const auto [last, end] = find(item.substr(dots + 2));
    if (end <= first)
      throw bad_input("{}: '{}' comes before '{}' in the model", option, *last, *first);
    return {first, end};
  }
  Names matches;
  std::ranges::copy_if(layers, std::back_inserter(matches), [&](const std::string& layer) {
    return fnmatch(item.c_str(), layer.c_str(), 0) == 0;
  });
  if (matches.empty()) throw unknown(option, "layer", item, layers);
  return matches;
}

}  // namespace

Names select_layers(std::string_view option, const std::string& list, const Names& layers) {
  Names selected;
  for (const std::string& item : split(list, ',')) {
    std::ranges::move(select_one(option, item, layers), std::back_inserter(selected));
  }
  return selected;
}

std::vector<std::optional<size_t>> match_ports(std::string_view option, std::string_view noun,
                                               const Names& keys, const Names& ports) {
  std::vector<std::optional<size_t>> matches(ports.size());
  const auto unnamed = std::ranges::count(keys, "");
  if (unnamed > 0 && unnamed != std::ssize(keys)) {
    throw bad_input("{}: give every value its {}'s name, or none", option, noun);
  }
  if (unnamed > 0 && keys.size() != ports.size()) {
    throw bad_input("{} has {}, but the model has {}: {}", option, format_count(unnamed, "value"),
                    format_count(std::ssize(ports), noun), list_some(ports))
        .with_hint(fmt::format("give one for each {}; several files of one data set go in one "
                               "value, with commas or as a quoted glob",
                               noun));
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    const size_t port = unnamed > 0 ? i : std::ranges::find(ports, keys[i]) - ports.begin();
    if (port == ports.size()) throw unknown(option, noun, keys[i], ports);
    if (matches[port]) throw bad_input("{} names the {} '{}' twice", option, noun, keys[i]);
    matches[port] = i;
  }
  return matches;
}

std::vector<size_t> match_all_ports(std::string_view option, std::string_view noun,
                                    const Names& keys, const Names& ports) {
  std::vector<size_t> matches;
  for (const std::optional<size_t> match : match_ports(option, noun, keys, ports)) {
    if (!match)
      throw bad_input("{} has nothing for the {} '{}'", option, noun, ports[matches.size()]);
    matches.push_back(*match);
  }
  return matches;
}

std::pair<std::string, std::string> split_key(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos || text.find('/') < equals) return {"", text};
  return {text.substr(0, equals), text.substr(equals + 1)};
}

}  // namespace abreast::engine
