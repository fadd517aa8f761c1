#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/data/array.h"

// Labels that name their classes, or number them in a way of their own.
namespace abreast::engine {

inline constexpr int kClassesFormat = 1;
inline constexpr const char* kClassesFile = "classes.json";

// The classes' names, in the order of the model's outputs.
using ClassList = std::vector<std::string>;

std::string classes_text(const ClassList& classes);
// Whether a file is meant as one, and does not merely have its usual name.
bool holds_classes(const Path& path);
// From such a file, a JSON list, or text with a name on each line or all on one. The text may have
// the labels' column name as its `header`.
ClassList read_classes(const Path& path, const std::string& header = "");

// The list that these labels imply for a model of `count` classes. Numbers that are all in range
// stand for themselves; anything else goes in ascending order.
ClassList infer_classes(const Series& labels, int64_t count);

// Whether there are some, and each is True or False in some letter case.
bool are_truths(const std::vector<std::string>& texts);

// How many classes labels name for an output of this shape whose loss is not over classes, such as
// a squared error; 0 if they are no such names. One value tells two classes apart.
int64_t classes_to_regress_on(const SeriesSource& labels, const Shape& output, bool has_list);

// The class of each value that the labels have. Throws if one is not in the list.
std::map<float, int64_t> code_labels(const Series& labels, const ClassList& classes);

}  // namespace abreast::engine
