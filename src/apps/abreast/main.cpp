#include "apps/abreast/examine.h"
#include "apps/cli/perform.h"
#include "apps/cli/run.h"

int main(int argc, char** argv) {
  using namespace abreast::engine;
  int own_status = 0;
  const int status = exit_status([&](Console& console) {
    const Invocation invocation = parse_arguments(std::vector<std::string>(argv + 1, argv + argc));
    const Path worker =
        std::filesystem::read_symlink("/proc/self/exe").replace_filename("abreast-worker");
    if (!invocation.program.empty()) {
      own_status = run_program(invocation, {.worker_command = {worker}, .console = console});
      return std::string();
    }
    if (!invocation.run_folder.empty()) return show_run(invocation, console);
    if (invocation.task == Task::test_links) {
      Examination examination =
          consult_doctor(invocation, {.worker_command = {worker}, .console = console});
      own_status = examination.has_error ? 1 : 0;
      return std::move(examination.text);
    }
    return perform(invocation, {worker}, console);
  });
  return status != 0 ? status : own_status;
}
