#include "agent/run/outer_options.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/fields.h"
#include "core/graph/settings.h"

namespace abreast::engine {

std::string outer_text(const WrittenOptions& options, int receipt) {
  Json listed = Json::array();
  for (const auto& [name, value] : options) listed.push_back({{"name", name}, {"value", value}});
  return to_line({{"options", listed}, {"receipt", shared_path(receipt)}});
}

void apply_outer_options(Task task, Options& options) {
  const char* text = std::getenv(kOuterVariable);
  if (text == nullptr) return;
  note_outer_status(0);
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
