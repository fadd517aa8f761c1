#pragma once

// A profile as JSON. docs/formats.md describes it.

#include <string>
#include <string_view>

#include "core/graph/graph.h"
#include "core/plan/profile.h"

namespace abreast::engine {

inline constexpr int kProfileFormat = 1;

std::string profile_text(const Profile& profile, const Graph& graph);

// The graph that the profile is of must be made with these before the rest can be read.
Rewrites read_profile_rewrites(std::string_view text, const std::string& name);
Profile read_profile(std::string_view text, const std::string& name, const Graph& graph);

}  // namespace abreast::engine
