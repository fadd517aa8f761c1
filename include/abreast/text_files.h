#pragma once

// Text files as people save them, read as `abreast train --data` reads its own. See docs/data.md.
// These throw BadInput.

#include <abreast/arguments.h>

namespace abreast {

// In UTF-8, and without their ends.
ABREAST_PUBLIC std::vector<std::string> read_lines(const std::string& path);

struct CsvRow {
  int64_t line = 0;
  std::vector<std::string> cells;  // one for each column that was asked for
  std::string fault;               // empty, unless the row does not fit the header
};

// The rows of a CSV or TSV file below the header that names these columns, in any order and any
// letter case.
ABREAST_PUBLIC std::vector<CsvRow> read_csv(const std::string& path,
                                            const std::vector<std::string>& columns);

}  // namespace abreast
