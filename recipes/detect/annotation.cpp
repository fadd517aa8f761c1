#include "detect/annotation.h"

#include <utf8.h>

#include <charconv>
#include <cmath>
#include <pugixml.hpp>

namespace recipes::detect {
namespace {

std::optional<double> number_in(const pugi::xml_node& parent, const char* tag) {
  const std::string text = trimmed(parent.child_value(tag));
  if (text.empty()) return std::nullopt;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && *end == 0 && std::abs(number) < 1e9) return number;
  throw bad_input("<{}> is {:?}, and not a number of pixels", tag, text);
}

Object read_object(const pugi::xml_node& node, size_t number) {
  Object object{.name = trimmed(node.child_value("name"))};
  if (object.name.empty()) throw bad_input("object {} has no <name>", number);
  if (!utf8::is_valid(object.name) || object.name.find_first_of("\r\n") != std::string::npos)
    throw bad_input("the <name> of object {} is not one line of UTF-8", number);
  const std::string owner = fmt::format("object {} ({})", number, object.name);
  const pugi::xml_node box = node.child("bndbox");
  if (box.empty()) {
    throw bad_input("{} has no <bndbox>{}", owner,
                    node.child("polygon").empty()
                        ? ""
                        : ", but a <polygon>: this is LabelMe's format, not VOC");
  }
  const auto edge = [&](const char* tag) {
    if (const std::optional<double> value = number_in(box, tag)) return *value;
    throw bad_input("{} has no <{}>", owner, tag);
  };
  const Box given{edge("xmin"), edge("ymin"), edge("xmax"), edge("ymax")};
  if (given.area() == 0) {
    throw bad_input("{} has a box with no area, from ({}, {}) to ({}, {})", owner, given.left,
                    given.top, given.right, given.bottom);
  }
  // VOC counts pixels from 1, and a box includes both of its ends.
  object.box = {given.left - 1, given.top - 1, given.right, given.bottom};
  const std::string difficult = trimmed(node.child_value("difficult"));
  object.is_difficult = difficult == "1" || difficult == "true" || difficult == "True";
  return object;
}

}  // namespace

Annotation parse_annotation(const std::string& bytes) {
  if (trimmed(bytes).empty()) throw bad_input("the file is empty");
  pugi::xml_document document;
  if (const pugi::xml_parse_result result = document.load_buffer(bytes.data(), bytes.size());
      !result)
    throw bad_input("it is not XML: at byte {}: {}", result.offset, result.description());
  const pugi::xml_node root = document.child("annotation");
  if (root.empty()) throw bad_input("it has no <annotation>, so it is not Pascal VOC");
  const auto side = [&](const char* tag) {
    return std::llround(number_in(root.child("size"), tag).value_or(0));
  };
  Annotation annotation{trimmed(root.child_value("filename")), {side("width"), side("height")}, {}};
  for (const pugi::xml_node& object : root.children("object"))
    annotation.objects.push_back(read_object(object, annotation.objects.size() + 1));
  return annotation;
}

}  // namespace recipes::detect
