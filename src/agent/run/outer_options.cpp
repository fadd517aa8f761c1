#include "agent/run/outer_options.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/fields.h"
#include "core/graph/settings.h"

namespace abreast::engine {
namespace {

// sitecustomize.py does the same for a Python program, as it imports abreast.
void take_back_rank_variables() {
  const char* text = std::getenv(kRankVariable);
  if (text == nullptr) return;
  const Json settings = parse_json(text, kRankVariable);
  unsetenv(kRankVariable);
  for (const auto& [name, values] : settings.at("to_restore").items()) {
    const char* now = std::getenv(name.c_str());
    if (now == nullptr || values.at(0) != now) continue;
    values.at(1).is_null()
        ? unsetenv(name.c_str())
        : setenv(name.c_str(), values.at(1).get<std::string>().c_str(), /*overwrite=*/1);
  }
}

}  // namespace

std::string outer_text(const WrittenOptions& options, int receipt) {
  Json listed = Json::array();
  for (const auto& [name, value] : options) listed.push_back({{"name", name}, {"value", value}});
  return to_line({{"options", listed}, {"receipt", shared_path(receipt)}});
}

void apply_outer_options(Task task, Options& options) {
  const char* text = std::getenv(kOuterVariable);
  if (text == nullptr) return;
  note_outer_status(0);
  take_back_rank_variables();
  const Json outer = parse_json(text, kOuterVariable);
  const std::vector<Option> known = options_for(task);
  for (const Field& option : Field(outer, kOuterVariable)["options"].items()) {
    // A program may evaluate as well as train, and some options are for training alone.
    const auto found = std::ranges::find(known, option["name"].text(), &Option::name);
    if (found != known.end() && (found->name != "out" || task == Task::train))
      found->set(options, option["value"].text());
  }
}

void note_outer_status(int status) {
  const char* text = std::getenv(kOuterVariable);
  if (text == nullptr) return;
  const Json outer = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  std::ofstream(text_field(outer, "receipt")) << status;
}

}  // namespace abreast::engine
