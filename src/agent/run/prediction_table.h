#pragma once

#include "core/data/classes.h"
#include "core/job/messages.h"

namespace abreast::engine {

// The delimiter, if a file of predictions with this name is a table, or nothing if it holds arrays.
// Throws if the name's ending promises some other format.
std::optional<char> prediction_delimiter(const Path& out);

// Writes a header, and a row for each sample with the values of every output. `arrays` is the file
// that the workers wrote. `classes` name the columns, if they fit the model's only output.
void write_prediction_table(const PlanReport& planned, const SharedFile& arrays,
                            const ClassList& classes, char delimiter, int descriptor);

}  // namespace abreast::engine
