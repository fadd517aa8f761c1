#pragma once

#include <map>
#include <string>

namespace abreast::engine {

using Variables = std::map<std::string, std::string>;
Variables environment_variables();

}  // namespace abreast::engine
