#include "cli/perform.h"
#include "cli/run.h"

int main(int argc, char** argv) {
  using namespace abreast;
  int programs_status = 0;
  const int status = exit_status([&](Console& console) {
    const Invocation invocation = parse_arguments(std::vector<std::string>(argv + 1, argv + argc));
    if (!invocation.program.empty()) {
      programs_status = run_program(invocation);
      return std::string();
    }
    const Path worker =
        std::filesystem::read_symlink("/proc/self/exe").replace_filename("abreast-worker");
    return perform(invocation, {worker}, console);
  });
  return status != 0 ? status : programs_status;
}
