#pragma once

#include "core/data/csv_layout.h"

namespace abreast::engine {

// Sets the features and the label of a layout whose width and names are known. Returns remarks for
// the user on what was left out or put in another order. `name` is for errors.
std::vector<std::string> choose_columns(CsvLayout& layout, const std::string& name,
                                        const CsvOptions& options, const KnownColumns& known);

}  // namespace abreast::engine
