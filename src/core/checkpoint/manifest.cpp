#include "core/checkpoint/manifest.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/fields.h"
#include "base/json.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

// The checksum is that of the text with these in its place.
constexpr std::string_view kBlank = "00000000000000000000000000000000";

// JSON has no word for what is not finite, and a validation loss may be.
Json exact(double value) {
  return std::isfinite(value) ? Json(value) : Json(fmt::format("{}", value));
}

double read_exact(const Field& field) {
  if (!field.is_text()) return field.number();
  if (const std::optional<double> value = parse_number<double>(field.text())) return *value;
  throw field.error("must be a number");
}

Json record_json(const MonitorState::Record& record) {
  return {{"score", record.score}, {"step", record.step}, {"waited", record.waited}};
}

MonitorState::Record read_record(const Field& field) {
  return {field["score"].number(), field["step"].integer(0, INT64_MAX),
          field["waited"].integer(0, INT64_MAX)};
}

Facts read_facts(const Field& field) {
  Facts facts;
  for (const auto& [key, value] : field.entries()) facts[key] = value.text();
  return facts;
}

}  // namespace

std::string describe_changes(const RunDetails& stored, const RunDetails& now, bool has_finished) {
  constexpr size_t kShown = 4;
  Facts before;
  Facts after;
  const auto compare = [&](const Facts& old, const Facts& current) {
    before.insert(old.begin(), old.end());
    after.insert(current.begin(), current.end());
  };
  if (!stored.code.empty()) compare(stored.code, now.code);
  for (const auto& fact : stored.optional) {
    if (now.optional.contains(fact.first)) compare({fact}, {*now.optional.find(fact.first)});
  }
  if (has_finished && !now.length.empty() && stored.length == now.length)
    compare(stored.tuning, now.tuning);

  // A value that has changed says more than one that has come or gone with it.
  std::vector<std::string> names = differing(before, after);
  std::ranges::stable_partition(names, [&](const std::string& name) {
    return before.contains(name) && after.contains(name);
  });
  for (size_t i = kShown; i < names.size(); ++i) before[names[i]] = after[names[i]];
  return describe_differences(before, "there", after, "now") +
         (names.size() > kShown ? fmt::format("; and {} more", names.size() - kShown) : "");
}

std::string manifest_text(const Manifest& manifest) {
  const Position& position = manifest.position;
  Json totals = Json::array();
  for (const double total : position.epoch_totals) totals.push_back(exact(total));
  Json history = Json::array();
  for (size_t i = 0; i < manifest.history.size(); ++i) {
    Json scores = Json::array();
    for (const auto& [name, value] : manifest.history[i].scores) {
      scores.push_back({{"name", name}, {"value", exact(value)}});
    }
    history.push_back({{"epoch", manifest.history[i].epoch},
                       {"seconds", manifest.epoch_seconds.at(i)},
                       {"scores", scores}});
  }
  std::string text = to_pretty(
      {{"format", kCheckpointFormat},
       {"checksum", kBlank},
       {"state_checksum", manifest.state_checksum},
       {"run", manifest.run},
       {"details",
        {{"code", manifest.details.code},
         {"optional", manifest.details.optional},
         {"tuning", manifest.details.tuning},
         {"length", manifest.details.length}}},
       {"stream", manifest.stream},
       {"began", manifest.began},
       {"steps", position.steps},
       {"optimizer_iterations", position.optimizer_iterations},
       {"micro_batch_size", manifest.micro_batch_size},
       {"epoch_totals", totals},
       {"epoch_seconds", position.epoch_seconds},
       {"monitor",
        {{"best", record_json(position.monitor.best)},
         {"plateau", record_json(position.monitor.plateau)},
         {"rate_factor", position.monitor.rate_factor}}},
       {"loss_scale",
        {{"factor", position.loss_scale.factor}, {"good_steps", position.loss_scale.good_steps}}},
       {"history", history}});
  return text.replace(text.find(kBlank), kBlank.size(), digest(text));
}

Manifest read_manifest(std::string text, const std::string& name) {
  const Json json = parse_unbounded_json(text, name);
  const Field file(json, name);
  file["format"].integer(1);
  try {
    file.check_format(kCheckpointFormat);
  } catch (Error& error) {
    throw LaterFormat(std::move(error));
  }
  const std::string checksum = file["checksum"].text();
  const size_t place = text.find(checksum);
  if (place == std::string::npos ||
      digest(text.replace(place, kBlank.size(), kBlank)) != checksum) {
    throw file.error("its checksum is wrong");
  }

  constexpr int64_t kMost = int64_t{1} << 53;
  Manifest manifest;
  manifest.run = read_facts(file["run"]);
  if (file.has("details")) {
    const Field details = file["details"];
    manifest.details = {read_facts(details["code"]), read_facts(details["optional"]),
                        read_facts(details["tuning"]), details["length"].text()};
  }
  if (file.has("stream")) manifest.stream = file["stream"].integer(0);
  if (file.has("began")) manifest.began = file["began"].integer(0, kMost);
  manifest.state_checksum = file["state_checksum"].text();
  manifest.micro_batch_size = file["micro_batch_size"].integer(0);
  Position& position = manifest.position;
  position.steps = file["steps"].integer(1, kMost);
  position.optimizer_iterations = file["optimizer_iterations"].integer(0, kMost);
  position.epoch_seconds = file["epoch_seconds"].amount();
  if (file.has("monitor")) {
    const Field monitor = file["monitor"];
    position.monitor = {read_record(monitor["best"]), read_record(monitor["plateau"]),
                        monitor["rate_factor"].amount()};
  }
  if (file.has("loss_scale"))
    position.loss_scale = {std::max(1.0, file["loss_scale"]["factor"].amount()),
                           file["loss_scale"]["good_steps"].integer(0, kMost)};
  for (const Field& total : file["epoch_totals"].items()) {
    position.epoch_totals.push_back(read_exact(total));
  }
  for (const Field& epoch : file["history"].items()) {
    EpochRecord& record = manifest.history.emplace_back();
    record.epoch = epoch["epoch"].integer(1);
    for (const Field& score : epoch["scores"].items()) {
      record.scores.emplace_back(score["name"].text(), read_exact(score["value"]));
    }
    manifest.epoch_seconds.push_back(epoch["seconds"].amount());
  }
  return manifest;
}

}  // namespace abreast::engine
