#include "core/plan/profile_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "core/plan/plan_file.h"

namespace abreast::engine {
namespace {

constexpr int64_t kMostDevices = 4096;

Json cost_json(const NodeCost& cost) {
  return {{"forward_seconds", cost.forward_seconds},
          {"backward_seconds", cost.backward_seconds},
          {"kept_bytes", cost.kept_bytes},
          {"scratch_bytes", cost.scratch_bytes}};
}

Json link_json(const Link& link) {
  return {{"latency_seconds", link.latency_seconds}, {"bytes_per_second", link.bytes_per_second}};
}

NodeCost read_cost(const Field& field, size_t sizes) {
  field.with_keys({"forward_seconds", "backward_seconds", "kept_bytes", "scratch_bytes"});
  const auto series = [&](const char* key) {
    std::vector<double> values;
    for (const Field& item : field[key].items()) values.push_back(item.amount());
    if (values.size() != sizes) throw field[key].error("must have a value for each batch size");
    return values;
  };
  return {series("forward_seconds"), series("backward_seconds"), series("kept_bytes"),
          series("scratch_bytes")};
}

DeviceKind read_kind(const std::string& name, const Field& field, const Graph& graph) {
  field.with_keys({"batch_sizes", "step_seconds", "update_seconds_per_weight", "nodes", "loss"});
  DeviceKind kind{.name = name,
                  .step_seconds = field["step_seconds"].positive(),
                  .update_seconds_per_weight = field["update_seconds_per_weight"].amount()};
  for (const Field& size : field["batch_sizes"].items()) {
    kind.batch_sizes.push_back(
        size.integer(kind.batch_sizes.empty() ? 1 : kind.batch_sizes.back() + 1));
  }
  if (kind.batch_sizes.size() < 2) throw field["batch_sizes"].error("must have two or more");
  const Field nodes = field["nodes"];
  for (const Node& node : graph.nodes) {
    kind.nodes.push_back(read_cost(nodes[node.name], kind.batch_sizes.size()));
  }
  if (nodes.entries().size() != graph.nodes.size())
    throw nodes.error("has nodes that the model lacks");
  kind.nodes.push_back(read_cost(field["loss"], kind.batch_sizes.size()));
  return kind;
}

int64_t read_size(const Field& field) {
  if (!field.is_text()) return field.integer(1, int64_t{1} << 60);
  if (const std::optional<int64_t> bytes = parse_bytes(field.text())) return *bytes;
  throw field.error("must be a size, such as \"16GiB\"");
}

ProfiledDevice read_device(const Field& field, const std::vector<DeviceKind>& kinds) {
  field.with_keys({"name", "host", "kind", "speed", "memory_bytes", "all_cores"});
  const auto kind = std::ranges::find(kinds, field["kind"].text(), &DeviceKind::name);
  if (kind == kinds.end()) throw field["kind"].error("is not one of the kinds");
  return {.name = field["name"].text(),
          .host = field.has("host") ? field["host"].text() : "",
          .kind = static_cast<int>(kind - kinds.begin()),
          .speed = field.has("speed") ? field["speed"].positive() : 1,
          .memory_bytes = read_size(field["memory_bytes"]),
          .is_all_cores = field.has("all_cores") && field["all_cores"].flag()};
}

Link read_link(const Field& field) {
  field.with_keys({"devices", "latency_seconds", "bytes_per_second"});
  return {field["latency_seconds"].amount(), field["bytes_per_second"].positive()};
}

void read_links(const Field& field, Profile& profile) {
  field.with_keys({"within_host", "between_hosts", "pairs", "collective_latency_factor",
                   "collective_time_factor"});
  profile.within_host = read_link(field["within_host"]);
  if (has_several_hosts(profile)) profile.between_hosts = read_link(field["between_hosts"]);
  for (const Field& pair : field.has("pairs") ? field["pairs"].items() : std::vector<Field>()) {
    std::vector<int> ends;
    for (const Field& end : pair["devices"].items()) {
      ends.push_back(static_cast<int>(end.integer(0, std::ssize(profile.devices) - 1)));
    }
    if (ends.size() != 2 || ends[0] == ends[1]) throw pair["devices"].error("must be two ids");
    profile.pairs[std::minmax(ends[0], ends[1])] = read_link(pair);
  }
  const auto factor = [&](const char* key) { return field.has(key) ? field[key].positive() : 1; };
  profile.collective_latency_factor = factor("collective_latency_factor");
  profile.collective_time_factor = factor("collective_time_factor");
}

}  // namespace

std::string profile_text(const Profile& profile, const Graph& graph) {
  Json json{{"format", kProfileFormat}, {"rewrites", rewrites_json(profile.rewrites)}};
  for (const ProfiledDevice& device : profile.devices) {
    json["devices"].push_back({{"name", device.name},
                               {"host", device.host},
                               {"kind", profile.kinds[device.kind].name},
                               {"speed", device.speed},
                               {"memory_bytes", device.memory_bytes},
                               {"all_cores", device.is_all_cores}});
  }
  Json links{{"within_host", link_json(profile.within_host)},
             {"collective_latency_factor", profile.collective_latency_factor},
             {"collective_time_factor", profile.collective_time_factor}};
  if (has_several_hosts(profile)) links["between_hosts"] = link_json(profile.between_hosts);
  for (const auto& [ends, link] : profile.pairs) {
    links["pairs"].emplace_back(link_json(link))["devices"] = {ends.first, ends.second};
  }
  json["links"] = links;
  for (const DeviceKind& kind : profile.kinds) {
    Json entry{{"batch_sizes", kind.batch_sizes},
               {"step_seconds", kind.step_seconds},
               {"update_seconds_per_weight", kind.update_seconds_per_weight},
               {"loss", cost_json(kind.nodes.back())}};
    for (size_t id = 0; id < graph.nodes.size(); ++id) {
      entry["nodes"][graph.nodes[id].name] = cost_json(kind.nodes[id]);
    }
    json["kinds"][kind.name] = entry;
  }
  return to_pretty(json);
}

Rewrites read_profile_rewrites(std::string_view text, const std::string& name) {
  const Json json = parse_json(text, name);
  const Field file(json, name);
  file.check_format(kProfileFormat);
  return read_rewrites(file);
}

Profile read_profile(std::string_view text, const std::string& name, const Graph& graph) {
  const Json json = parse_json(text, name);
  const Field file(json, name);
  file.check_format(kProfileFormat);
  file.with_keys({"format", "note", "rewrites", "devices", "links", "kinds"});
  Profile profile{.rewrites = read_rewrites(file)};
  for (const auto& [kind, field] : file["kinds"].entries()) {
    profile.kinds.push_back(read_kind(kind, field, graph));
  }
  for (const Field& field : file["devices"].items()) {
    if (!profile.devices.empty() && profile.devices.back().is_all_cores) {
      throw field.error("comes after the device of all the cores, which must be the last");
    }
    profile.devices.push_back(read_device(field, profile.kinds));
  }
  if (profile.devices.empty() || profile.devices[0].is_all_cores ||
      std::ssize(profile.devices) > kMostDevices) {
    throw file["devices"].error(fmt::format("must have from 1 to {} devices", kMostDevices));
  }
  read_links(file["links"], profile);
  return profile;
}

}  // namespace abreast::engine
