#include "detect/annotation.h"

#include <utf8.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <pugixml.hpp>

namespace recipes::detect {
namespace {

// Finds a child by its tag, ignoring letter case.
pugi::xml_node child_of(const pugi::xml_node& parent, const char* tag) {
  return parent.find_child(
      [&](const pugi::xml_node& node) { return lowercase(node.name()) == tag; });
}

std::string text_in(const pugi::xml_node& parent, const char* tag) {
  return trimmed(child_of(parent, tag).child_value());
}

std::optional<double> number_in(const pugi::xml_node& parent, const char* tag) {
  std::string text = text_in(parent, tag);
  if (text.empty()) return std::nullopt;
  // A comma is read as a decimal mark, unless it could be a thousands separator.
  if (const size_t comma = text.find(',');
      comma != std::string::npos && (text.size() != comma + 4 || text.starts_with("0,")))
    text[comma] = '.';
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && *end == 0 && std::abs(number) < 1e9) return number;
  throw bad_input("<{}> is {:?}, and not a number of pixels", tag, text_in(parent, tag));
}

Object read_object(const pugi::xml_node& node, size_t number) {
  Object object{.name = text_in(node, "name")};
  if (object.name.empty()) throw bad_input("object {} has no <name>", number);
  if (!utf8::is_valid(object.name) || object.name.find_first_of("\r\n") != std::string::npos)
    throw bad_input("the <name> of object {} is not one line of UTF-8", number);
  const std::string owner = fmt::format("object {} ({})", number, object.name);
  const pugi::xml_node box = child_of(node, "bndbox");
  if (box.empty()) {
    throw bad_input("{} has no <bndbox>{}", owner,
                    child_of(node, "polygon").empty()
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
  object.box = given;
  const std::string difficult = lowercase(text_in(node, "difficult"));
  object.is_difficult = difficult == "1" || difficult == "true";
  return object;
}

// The threshold is above 1 because a box in fractions may extend a little past the image's edge.
bool is_fractional(const Object& object) {
  return std::max(object.box.right, object.box.bottom) < 1.5;
}

}  // namespace

Box Annotation::in_pixels(const Box& given, Size image) const {
  const auto scaled = [&](double edge, int64_t side) {
    return has_fractions ? std::round(edge * static_cast<double>(side)) : edge;
  };
  // VOC numbers pixels from 1, and its boxes include both their first and last pixels.
  return {scaled(given.left, image.width) - 1, scaled(given.top, image.height) - 1,
          scaled(given.right, image.width), scaled(given.bottom, image.height)};
}

Annotation parse_annotation(const std::string& bytes) {
  if (trimmed(bytes).empty()) throw bad_input("the file is empty");
  pugi::xml_document document;
  if (const pugi::xml_parse_result result = document.load_buffer(bytes.data(), bytes.size());
      !result)
    throw bad_input("it is not XML: at byte {}: {}", result.offset, result.description());
  const pugi::xml_node root = child_of(document, "annotation");
  if (root.empty()) throw bad_input("it has no <annotation>, so it is not Pascal VOC");
  const auto side = [&](const char* tag) {
    return std::llround(number_in(child_of(root, "size"), tag).value_or(0));
  };
  Annotation annotation{text_in(root, "filename"), {side("width"), side("height")}, {}};
  std::vector<Object>& objects = annotation.objects;
  for (const pugi::xml_node& node : root.children()) {
    if (lowercase(node.name()) == "object")
      objects.push_back(read_object(node, objects.size() + 1));
  }
  const auto small = std::ranges::find_if(objects, is_fractional);
  annotation.has_fractions = small != objects.end();
  if (annotation.has_fractions && !std::ranges::all_of(objects, is_fractional)) {
    throw bad_input("object {} ({}) has its box in fractions of the picture, and others in pixels",
                    small - objects.begin() + 1, small->name);
  }
  if (annotation.has_fractions && annotation.size == Size{1, 1}) annotation.size = {};
  return annotation;
}

}  // namespace recipes::detect
