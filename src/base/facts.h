#pragma once

#include <map>
#include <string>
#include <vector>

namespace abreast::engine {

// What makes two jobs the same one: fingerprints of files, and options, by name.
using Facts = std::map<std::string, std::string>;

// The names whose values differ. An option that was not given is absent.
std::vector<std::string> differing(const Facts& ours, const Facts& theirs);

// "--seed is 1 here and 2 there; ...". `here` and `there` are the words for the two sides.
std::string describe_differences(const Facts& ours, const std::string& here, const Facts& theirs,
                                 const std::string& there);

}  // namespace abreast::engine
