#pragma once

// These functions read text files by the same rules as `abreast train --data`, which docs/data.md
// describes. They throw BadInput if a file cannot be read.

#include <abreast/arguments.h>

namespace abreast {

// Returns the file's lines in UTF-8, without their line endings.
ABREAST_PUBLIC std::vector<std::string> read_lines(const std::string& path);

struct CsvRow {
  int64_t line = 0;
  // There is one cell for each requested column.
  std::vector<std::string> cells;
  // This says why the row does not match the header, and is empty if it does.
  std::string fault;
};

// Returns the rows of a CSV or TSV file below its header. The header must name the given columns,
// in any order and in any letter case.
ABREAST_PUBLIC std::vector<CsvRow> read_csv(const std::string& path,
                                            const std::vector<std::string>& columns);

}  // namespace abreast
