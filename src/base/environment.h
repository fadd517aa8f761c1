#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace abreast::engine {

using Variables = std::map<std::string, std::string>;
Variables environment_variables();

// Where Abreast keeps what it remembers for this user, under XDG_STATE_HOME.
std::filesystem::path state_folder(const Variables& variables = environment_variables());

}  // namespace abreast::engine
