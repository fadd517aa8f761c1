#pragma once

#include "data/array.h"
#include "data/sheet_layout.h"

namespace abreast {

// CSV or TSV files, read once into temporary files of float32 that all workers map.
struct Sheets {
  Descriptor features_file;
  Descriptor labels_file;
  SeriesSource features;
  std::optional<SeriesSource> labels;
  KnownColumns columns;  // that were read, if their names are known
  std::string description;
};

// The files must all have the input columns of the first, or those that are known. They may be
// gzipped. Labels that are only to be left out, as for prediction, may be anything.
Sheets read_sheets(const std::vector<std::string>& paths, const std::string& name,
                   const SheetOptions& options, bool wants_labels, const KnownColumns& known = {});

}  // namespace abreast
