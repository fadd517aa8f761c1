#include "agent/run/parquet.h"

#include <chrono>
#include <thread>

#include "agent/supervisor/process.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

// pandas is given an open file, since it would take some names for addresses.
constexpr const char* kConversion = R"(import sys
source, target, problem = sys.argv[1:]
try:
    import pandas
    table = pandas.read_parquet(open(source, "rb"))
    table.astype(dict.fromkeys(table.select_dtypes(bool), int)).to_csv(target, index=False)
except Exception as error:
    open(problem, "w").write(str(error).partition("\n")[0])
    sys.exit(1)
)";

}  // namespace

bool is_parquet(const Path& path) {
  const Descriptor file = open_input(path);
  const Mapping mapping(file.get());
  return mapping.bytes().starts_with("PAR1\x15");
}

std::string default_python() {
  return environment_variables().try_emplace("ABREAST_PYTHON", "python3").first->second;
}

Descriptor parquet_as_csv(const Path& path, const std::string& python) {
  Descriptor table = temporary_file();
  const Descriptor problem = temporary_file();
  // With -P, no module comes from the working directory.
  Process conversion({.command = {"/usr/bin/env", python, "-P", "-c", kConversion, path,
                                  shared_path(table.get()), shared_path(problem.get())}});
  std::optional<int> status;
  while (!(status = conversion.poll())) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (*status == 0) return table;
  const std::string reason(Mapping(problem.get()).bytes());
  throw bad_input("{} cannot be read as Parquet: {}", path.string(),
                  reason.empty() ? fmt::format("{} {}", python, describe_end(*status)) : reason)
      .with_hint(fmt::format(
          "that needs pandas and pyarrow in {}; ABREAST_PYTHON names another Python", python));
}

}  // namespace abreast::engine
