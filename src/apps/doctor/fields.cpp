#include "apps/doctor/fields.h"

#include <re2/re2.h>

#include <deque>
#include <map>
#include <set>

#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

using Names = std::vector<std::string>;
// Each field's type: empty for a plain value, and ending in [] for a list or {} for a map.
using Type = std::map<std::string, std::string>;

const std::map<std::string, Type>& schema() {
  static const std::map<std::string, Type> all = [] {
    std::map<std::string, Type> types;
    constexpr std::string_view kText =
#include "apps/doctor/schema.inc"
        ;
    for (const std::string& line : split(kText, '\n')) {
      const Names words = split(line, ' ');
      for (const std::string& word :
           std::span(words).subspan(line.starts_with('#') ? words.size() : 1)) {
        const Names parts = split(word, ':');
        types[words.front()][parts.front()] = parts.size() > 1 ? parts.back() : "";
      }
    }
    return types;
  }();
  return all;
}

std::string element_of(const std::string& type) {
  return type.substr(0, type.find_first_of("[{"));
}

// Empty if none is within a slip of the fingers.
std::string near_miss(const std::string& key, const Names& known) {
  if (known.empty() || key.size() > 64) return "";
  const std::string best = nearest(key, known);
  return edit_distance(lowercase(key), lowercase(best)) <=
                 std::max<size_t>(best.size() < 5 ? 1 : 2, best.size() / 4)
             ? best
             : "";
}

std::string consequence(const std::string& field) {
  if (field.starts_with("resources") || field == "limits" || field == "requests") {
    return "nothing under it is reserved. The pod may be put where no GPU is free, although it may "
           "still see one";
  }
  if (field == kGpu) return "no node has such a resource, so the pod is refused or stays Pending";
  return "Kubernetes drops it with all that is under it, or refuses the manifest";
}

void report_misspelling(Findings& findings, const std::string& file, int64_t line,
                        const std::string& wrong, const std::string& right) {
  Finding& finding =
      findings.add("misspelled-field", {file, line, wrong + ":"}, wrong, right, consequence(right));
  if (finding.wrong_word.empty())
    std::tie(finding.wrong_word, finding.right_word) = std::tie(wrong, right);
}

// Other vendors, and other kinds of NVIDIA's, have names of their own.
std::string meant_resource(const std::string& key) {
  const Names plain{"cpu", "memory", "ephemeral-storage", "storage", std::string(kGpu)};
  static const RE2 other(R"(hugepages-.*|nvidia\.com/(?:mig-.+|gpu[.-].+|gpu(?:mem|cores).*))");
  if (std::ranges::count(plain, key) > 0 || RE2::FullMatch(key, other)) return "";
  const std::string lower = lowercase(key);
  const auto has = [&](const char* part) { return lower.find(part) != std::string::npos; };
  const bool is_unowned_gpu =
      has("/") ? lower.starts_with("nvidia") && has("/gpu") : has("gpu") || has("nvidia");
  return is_unowned_gpu ? std::string(kGpu) : near_miss(key, plain);
}

// The shortest way down from a type to one that has the field.
std::string path_to(const std::string& field, const std::string& start) {
  std::deque<std::pair<std::string, std::string>> waiting{{start, ""}};
  for (std::set<std::string> seen; !waiting.empty(); waiting.pop_front()) {
    const auto [name, path] = waiting.front();
    if (!seen.insert(name).second || std::ranges::count(path, '.') > 3) continue;
    // A pod's own resources cannot hold GPUs.
    if (schema().at(name).contains(field) && !(name == "PodSpec" && field == "resources"))
      return path + field;
    for (const auto& [key, type] : schema().at(name)) {
      if (!type.empty() && key != "ephemeralContainers" &&
          !(name == "PodSpec" && key == "resources"))
        waiting.emplace_back(element_of(type), path + key + '.');
    }
  }
  return "";
}

class Checker {
 public:
  Checker(const std::string& file, Findings& findings) : file_(file), findings_(findings) {}

  void check(Yaml& value, const std::string& name) {
    if (!value.is_map) return;
    const Type& type = schema().at(name);
    around_.emplace_back(name, value.key);
    for (Yaml& child : value.children) {
      if (!type.contains(child.key)) mend(child, value, name);
      if (type.contains(child.key)) check_within(child, type.at(child.key), name);
    }
    around_.pop_back();
  }

 private:
  void check_within(Yaml& value, const std::string& type, const std::string& owner) {
    if (owner == "PodSpec" && value.key == "resources" && value["limits"][kGpu].exists()) {
      findings_.add("misplaced-field", {file_, value.line, "resources:"}, value.key,
                    "the container", "a pod's own resources cannot hold a GPU");
    }
    for (Yaml& child : value.children) {
      if (owner == "ResourceRequirements" && value.key != "claims")
        rename(child, meant_resource(child.key));
      if (type == "ReplicaSpec{}") mend_role(child);
      if (type != element_of(type)) check(child, element_of(type));
    }
    if (!type.empty() && type == element_of(type)) check(value, type);
  }

  void mend_role(Yaml& role) {
    const std::string meant =
        near_miss(role.key, {"Chief", "Evaluator", "Launcher", "Master", "PS", "Worker"});
    if (lowercase(meant) != lowercase(role.key)) rename(role, meant);
  }

  void rename(Yaml& field, const std::string& meant) {
    if (meant.empty()) return;
    report_misspelling(findings_, file_, field.line, field.key, meant);
    field.key = meant;
  }

  // What is under a key may tell what was meant, however it is spelled.
  static std::string by_content(const Yaml& field, const Names& absent) {
    const auto is_absent = [&](const char* name) { return std::ranges::count(absent, name) > 0; };
    const bool has_amounts =
        field[kGpu].exists() || field["cpu"].exists() || field["memory"].exists();
    if (has_amounts && is_absent("limits") && is_absent("claims"))
      return field[kGpu].exists() || !is_absent("requests")
                 ? "limits"
                 : nearest(field.key, {"limits", "requests"});
    if (has_amounts && is_absent("requests")) return "requests";
    if (!field["limits"].exists() && !field["requests"].exists()) return "";
    for (const char* name : {"resources", "resourcesPerNode"}) {
      if (is_absent(name)) return name;
    }
    return "";
  }

  void mend(Yaml& field, const Yaml& holder, const std::string& name) {
    Names absent;
    for (const auto& [key, type] : schema().at(name)) {
      if (!holder[key].exists()) absent.push_back(key);
    }
    std::string meant = by_content(field, absent);
    const std::string home = home_of(field.key);
    if (meant.empty() && home.empty()) meant = near_miss(field.key, absent);
    if (!meant.empty()) {
      rename(field, meant);
    } else if (!home.empty()) {
      findings_.add("misplaced-field", {file_, field.line, field.key + ":"}, field.key, home,
                    consequence(field.key == kGpu ? "limits" : field.key));
    } else {
      findings_.add("unknown-field", {file_, field.line, field.key + ":"}, field.key, name);
    }
  }

  // Below this place, or else in or below one of the two around it.
  std::string home_of(const std::string& field) const {
    if (field == kGpu) return "the container's resources.limits";
    for (size_t up = 0; up < std::min<size_t>(3, around_.size()); ++up) {
      const auto& [type, key] = around_[around_.size() - 1 - up];
      const std::string path = path_to(field, type);
      if (!path.empty() && (up == 0 || std::ranges::count(path, '.') < 2))
        return fmt::format("{} of the {}", path, type);
    }
    return "";
  }

  const std::string& file_;
  Findings& findings_;
  std::vector<std::pair<std::string, std::string>> around_;  // types and keys, outermost first
};

}  // namespace

bool is_known_kind(const std::string& kind) {
  return schema().contains(kind) && schema().at(kind).contains("apiVersion") &&
         schema().at(kind).contains("spec");
}

void check_fields(Yaml& manifest, const std::string& file, Findings& findings) {
  Checker(file, findings).check(manifest, std::string(manifest["kind"].text));
}

void check_words(const std::vector<Line>& lines, const std::string& file, Findings& findings) {
  static const RE2 key(R"re(([\w./-]+)"?:)re", RE2::Latin1);
  const Names words{"resources", "limits", "requests", std::string(kGpu)};
  for (const Line& line : lines) {
    re2::StringPiece rest(line.text);
    for (std::string word; RE2::FindAndConsume(&rest, key, &word);) {
      const std::string meant = near_miss(word, words);
      const auto has_it = [&](const auto& type) { return type.second.contains(word); };
      if (!meant.empty() && meant != word && std::ranges::none_of(schema(), has_it))
        report_misspelling(findings, file, line.number, word, meant);
    }
  }
}

}  // namespace abreast::engine::doctor
