#include "base/facts.h"

#include "base/error.h"

namespace abreast::engine {
namespace {

std::string value_of(const Facts& facts, const std::string& name) {
  const auto found = facts.find(name);
  return found == facts.end() ? "not given" : found->second;
}

}  // namespace

std::vector<std::string> differing(const Facts& ours, const Facts& theirs) {
  Facts all = ours;
  all.insert(theirs.begin(), theirs.end());
  std::vector<std::string> names;
  for (const auto& [name, value] : all) {
    if (value_of(ours, name) != value_of(theirs, name)) names.push_back(name);
  }
  return names;
}

std::string describe_differences(const Facts& ours, const std::string& here, const Facts& theirs,
                                 const std::string& there) {
  std::vector<std::string> parts;
  for (const std::string& name : differing(ours, theirs)) {
    parts.push_back(fmt::format("{} is {} {}, and {} {}", name, value_of(ours, name), here,
                                value_of(theirs, name), there));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace abreast::engine
