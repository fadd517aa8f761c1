#pragma once

#include <map>

#include "core/data/array.h"
#include "core/data/csv_layout.h"

namespace abreast::engine {

// CSV or TSV files, read once into temporary files of float32 that all workers map.
struct CsvDataset {
  Descriptor features_file;
  Descriptor labels_file;
  SeriesSource features;
  std::optional<SeriesSource> labels;
  KnownColumns columns;  // that were read, if their names are known
  std::string description;
};

// The files must all have the input columns of the first, or those that are known. They may be
// gzipped. Labels that are only to be left out, as for prediction, may be anything. `converted` has
// CSV files that stand for some of the paths.
CsvDataset read_csv_dataset(const std::vector<std::string>& paths, const std::string& name,
                            const CsvOptions& options, bool wants_labels,
                            const KnownColumns& known = {},
                            const std::map<std::string, Descriptor>& converted = {});

}  // namespace abreast::engine
