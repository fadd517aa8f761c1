#pragma once

#include <optional>
#include <string>
#include <vector>

namespace abreast::engine {

// Columns are given by name, by number from 1, or as "first" or "last".
struct CsvOptions {
  std::string label;  // empty if there is none
  std::vector<std::string> skipped;
  std::optional<bool> has_header;
};

// The input columns that a table is expected to have. One with a header gives them by name,
// wherever they stand.
struct KnownColumns {
  enum class Of {
    earlier_table,   // of the same command, to which the options' numbers refer
    model,           // which takes only these
    starting_model,  // which may be trained on others
  };

  std::vector<std::string> inputs;  // empty if nothing is known
  std::string label;                // of an earlier table
  Of of = Of::earlier_table;
  std::string file;  // that they come from
};

// How a CSV or TSV file is laid out.
struct CsvLayout {
  char delimiter = ',';
  char decimal_mark = '.';
  int64_t first_line = 1;          // of the data
  std::vector<std::string> names;  // empty without a header
  size_t width = 0;                // without any empty columns at the end
  std::vector<size_t> features;    // in the order that the model takes them
  std::optional<size_t> label;
  std::string description;
};

// Judges by the first rows. Where those could be read in two ways, it refuses. `name` is for
// errors.
CsvLayout find_layout(std::string_view text, const std::string& name, const CsvOptions& options,
                      const KnownColumns& known);

}  // namespace abreast::engine
