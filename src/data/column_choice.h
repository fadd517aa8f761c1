#pragma once

#include "data/sheet_layout.h"

namespace abreast {

// Sets the features and the label of a layout whose width and names are known. Returns remarks for
// the user on what was left out or put in another order. `name` is for errors.
std::vector<std::string> choose_columns(SheetLayout& layout, const std::string& name,
                                        const SheetOptions& options, const KnownColumns& known);

}  // namespace abreast
