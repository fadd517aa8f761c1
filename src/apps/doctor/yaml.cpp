#include "apps/doctor/yaml.h"

#include <re2/re2.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>

#include <span>
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

constexpr int kMostDepth = 100;
constexpr int64_t kMostValues = 100'000;
constexpr int64_t kMostBytes = 16 << 20;  // of all their texts

using Lines = std::vector<Line>;

size_t indentation(const Line& line) {
  return line.text.find_first_not_of(" \t");
}
bool is_filler(const Line& line) {
  return trim(line.text).empty() || trim(line.text).starts_with('#');
}

bool is_key_at(const Line& line, size_t indent) {
  static const RE2 key(R"(\s*["']?[a-z][\w.-]*["']?:(?:\s|$))", RE2::Latin1);
  re2::StringPiece text(line.text);
  return indentation(line) == indent && RE2::Consume(&text, key);
}

// Whether a terminal has broken the last line, and this is its rest.
bool is_rest(const Lines& lines, size_t i, size_t indent) {
  const bool goes_on = i + 1 < lines.size() && (indentation(lines[i + 1]) > indent ||
                                                lines[i].text.size() == lines[i - 1].text.size());
  const bool is_widest = std::ranges::all_of(
      std::span(lines).subspan(i - std::min<size_t>(i, 50), std::min<size_t>(i, 50)),
      [&](const Line& other) { return other.text.size() <= lines[i - 1].text.size(); });
  return lines[i - 1].text.size() >= 40 && lines[i - 1].number + 1 == lines[i].number &&
         is_widest && goes_on && !lines[i].text.starts_with("---") &&
         !lines[i].text.starts_with("```");
}

// From a line that has one of its outermost keys. Returns the index after it.
size_t take_yaml(const Lines& lines, size_t anchor, size_t earliest, Lines& block) {
  const size_t indent = indentation(lines[anchor]);
  size_t i = anchor;
  for (size_t above = anchor; above > earliest; --above) {
    const Line& line = lines[above - 1];
    if (is_filler(line) || indentation(line) > indent) continue;
    if (!is_key_at(line, indent)) break;
    if (RE2::PartialMatch(line.text, R"(^\s*(?:kind|metadata|spec):)")) i = above - 1;
  }
  for (; i < lines.size(); ++i) {
    const Line& line = lines[i];
    if (is_filler(line) && indentation(line) != std::string::npos && indentation(line) <= indent)
      continue;
    const bool is_item = indentation(line) == indent && trim(line.text).starts_with("- ") &&
                         i > anchor && !block.empty() &&
                         std::ranges::any_of(block, [](const Line& earlier) {
                           return trim(earlier.text) == "items:";
                         });
    if (i > anchor && is_key_at(line, indent) && trim(line.text).starts_with("apiVersion")) break;
    if (is_filler(line) || indentation(line) > indent || is_key_at(line, indent) || is_item) {
      block.push_back({line.number, line.text.substr(std::min(indent, line.text.size()))});
    } else if (i > anchor && is_rest(lines, i, indent)) {
      block.back().text += line.text;
    } else {
      break;
    }
  }
  return i;
}

size_t take_json(const Lines& lines, size_t anchor, size_t earliest, Lines& block) {
  // Back to the brace that is still open at the key.
  size_t i = anchor;
  size_t column = lines[anchor].text.find("\"apiVersion\"");
  for (int depth = 1; depth > 0;) {
    while (column == 0 && i > earliest) column = lines[--i].text.size();
    if (column-- == 0) return anchor + 1;
    depth -= nesting_of(lines[i].text[column]);
  }
  int depth = 0;
  bool is_quoted = false;
  for (; i < lines.size(); ++i, column = 0) {
    if (!is_quoted)
      block.push_back({lines[i].number, ""});  // JSON's strings have no line breaks of their own
    bool is_escaped = false;
    for (const char c : std::string_view(lines[i].text).substr(column)) {
      block.back().text += c == '\t' ? ' ' : c;
      is_quoted = is_quoted != (c == '"' && !is_escaped);
      is_escaped = c == '\\' && !is_escaped;
      depth += is_quoted ? 0 : nesting_of(c);
      if (depth == 0) return i + 1;
    }
  }
  return i;
}

class Converter {
 public:
  explicit Converter(const Lines& lines) : lines_(lines) {}

  int64_t line_of(const YAML::Mark& mark) const {
    return lines_[std::clamp<int64_t>(mark.line, 0, std::ssize(lines_) - 1)].number;
  }

  Yaml convert(const YAML::Node& node, int depth) {
    Yaml value{.line = line_of(node.Mark()), .is_map = node.IsMap()};
    if (node.IsScalar()) value.text = node.Scalar();
    if (depth > kMostDepth)
      throw BadYaml(value.line, fmt::format("it is nested more than {} deep", kMostDepth));
    count(value.text, value.line);
    std::vector<Yaml> merged;
    for (auto item = node.begin(); !node.IsScalar() && item != node.end(); ++item) {
      Yaml child = convert(value.is_map ? item->second : YAML::Node(*item), depth + 1);
      if (value.is_map)
        std::tie(child.key, child.line) =
            std::pair(item->first.Scalar(), line_of(item->first.Mark()));
      count(child.key, child.line);
      (child.key == "<<" ? merged : value.children).push_back(std::move(child));
    }
    for (const Yaml& source : merged) merge(source, value);
    return value;
  }

 private:
  void count(const std::string& text, int64_t line) {
    bytes_ += std::ssize(text);
    if (++values_ > 2 * kMostValues || bytes_ > kMostBytes)
      throw BadYaml(line, "with its aliases written out, it is too large to be a job");
  }

  static void merge(const Yaml& source, Yaml& into) {
    constexpr size_t kMostKeys = 1000;
    for (const Yaml& child : source.children) {
      if (!source.is_map) merge(child, into);
      if (source.is_map && into.children.size() < kMostKeys && !into[child.key].exists())
        into.children.push_back(child);
    }
  }

  const Lines& lines_;
  int64_t values_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

const Yaml& Yaml::operator[](std::string_view name) const {
  static const Yaml none;
  const auto found = std::ranges::find(children, name, &Yaml::key);
  return found == children.end() ? none : *found;
}

std::vector<Lines> find_manifests(const Lines& lines) {
  static const RE2 kind(R"(^ *kind: +"?(?:\w*Job|Pod)\b)", RE2::Latin1);
  const bool is_fragment = std::ranges::none_of(
      lines, [](const Line& line) { return line.text.find("apiVersion") != std::string::npos; });
  std::vector<Lines> blocks;
  for (size_t i = 0, earliest = 0; i < lines.size();) {
    const std::string& text = lines[i].text;
    const size_t place = text.find("apiVersion");
    if (is_fragment && RE2::PartialMatch(text, kind)) {
      const size_t end = take_yaml(lines, i, earliest, blocks.emplace_back());
      i = earliest = end;
      continue;
    }
    if (place == std::string::npos || !RE2::PartialMatch(text, R"(apiVersion["']?\s*:)")) {
      ++i;
      continue;
    }
    Lines block;
    if (text.find("\"apiVersion\"") != std::string::npos) {
      i = take_json(lines, i, earliest, block);
    } else if (is_key_at(lines[i], indentation(lines[i])) && place <= indentation(lines[i]) + 1) {
      i = take_yaml(lines, i, earliest, block);
    } else if (text.find("kind:") != std::string::npos) {  // it has run into one line
      block.push_back({lines[i++].number,
                       text.substr(place > 0 && text[place - 1] == '{' ? place - 1 : place)});
    } else {
      ++i;
    }
    earliest = i;
    if (!block.empty()) blocks.push_back(std::move(block));
  }
  return blocks;
}

Yaml parse_yaml(const Lines& lines) {
  std::string text;
  int depth = 0;
  for (const Line& line : lines) {
    text += line.text + '\n';
    // The library would take all these in before it looked at their depth.
    for (const char c : line.text) {
      depth = std::max(0, depth + (c == '[' || c == '{' ? 1 : 0) - (c == ']' || c == '}' ? 1 : 0));
      if (depth > 10 * kMostDepth)
        throw BadYaml(line.number, fmt::format("it is nested more than {} deep", kMostDepth));
    }
    if (text.size() > 1 << 18)
      throw BadYaml(line.number, "it is larger than 256 KiB, and so too large to be a job");
  }
  Converter converter(lines);
  try {
    return converter.convert(YAML::Load(text), 0);
  } catch (const YAML::Exception& error) {
    throw BadYaml(converter.line_of(error.mark),
                  error.msg == "bad file" ? "it is nested too deep" : error.msg);
  }
}

}  // namespace abreast::engine::doctor
