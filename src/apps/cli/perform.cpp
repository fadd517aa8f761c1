#include "apps/cli/perform.h"

#include <sys/resource.h>

#include <csignal>

#include "agent/run/commands.h"
#include "agent/supervisor/signals.h"
#include "base/temporary_folder.h"
#include "base/text.h"
#include "core/report/files.h"
#include "core/report/table.h"

namespace abreast::engine {
namespace {

// For the checkpoints of a program that names no folder, which it still needs to recover. They
// outlast a job that has been stopped or has failed.
class TemporaryOut : public TemporaryFolder {
 public:
  TemporaryOut() = default;
  TemporaryOut(const TemporaryOut&) = delete;
  TemporaryOut& operator=(const TemporaryOut&) = delete;
  ~TemporaryOut() {
    std::error_code ignored;
    const bool is_unfinished =
        std::uncaught_exceptions() > 0 && !exists(path() / "model.safetensors", ignored);
    if (is_unfinished && exists(path() / "checkpoints", ignored)) keep();
  }
};

int tell(const std::function<std::string(Console&)>& work) {
  Console console(stderr);
  try {
    const std::string result = work(console);
    console.clear();
    if (std::fputs(result.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
      throw bad_input("cannot write to standard output: {}", errno_text());
    }
    return 0;
  } catch (const Interrupted& interrupted) {
    console.set_verbosity(Verbosity::lines);
    console.say(interrupted.what());
    return 128 + interrupted.signal();
  } catch (const Error& error) {
    console.say(fmt::format("error: {}", error.what()));
    if (!error.hint().empty()) console.say("hint: " + error.hint());
    return static_cast<int>(error.failure());
  } catch (const std::filesystem::filesystem_error& error) {
    console.say(fmt::format("error: {}: {}", error.path1().string(), error.code().message()));
    return static_cast<int>(Failure::input);
  } catch (const std::exception& error) {
    console.say(fmt::format("error: {}", error.what()));
    return static_cast<int>(Failure::internal);
  }
}

}  // namespace

std::string perform(Invocation invocation, const std::vector<std::string>& worker_command,
                    Console& console) {
  console.set_verbosity(invocation.options.verbosity);
  if (!invocation.answer.empty()) return invocation.answer;
  Options& options = invocation.options;
  apply_outer_options(invocation.task, options);
  std::optional<TemporaryOut> folder;
  options.user.is_out_temporary =
      options.user.is_program && invocation.task == Task::train && options.out.empty();
  if (options.user.is_out_temporary) options.out = folder.emplace().path();

  const Environment environment{.worker_command = worker_command, .console = console};
  if (invocation.task == Task::plan) {
    const std::optional<PlanReport> planned = plan(options, environment);
    if (!planned) return "";
    return invocation.json ? planned->explanation_json : planned->explanation_text;
  }
  if (invocation.task != Task::evaluate) {
    const auto command = invocation.task == Task::train ? train : predict;
    const std::optional<RunReport> report = command(options, environment);
    std::string table = report && !report->devices.empty() ? device_table(*report) : "";
    // What a program prints of its predictions is the result.
    if (invocation.task == Task::train || !options.user.is_program) return table;
    if (!table.empty()) console.say(trim(table));
    return "";
  }
  const std::optional<RunReport> report = evaluate(options, environment);
  if (!report) return "";
  console.say(trim(device_table(*report)));
  const Scores& scores = report->history.front().scores;
  return invocation.json ? scores_json(scores) : format_scores(scores) + '\n';
}

int exit_status(const std::function<std::string(Console&)>& work) {
  std::signal(SIGPIPE, SIG_IGN);  // a reader of the log that goes away must not end the job
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on files' sizes is then an error like a full disk
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // a data set may be thousands
    files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 1 << 16));
    setrlimit(RLIMIT_NOFILE, &files);
  }
  const int status = tell(work);
  note_outer_status(status);
  return status;
}

void supervise_program(const std::vector<std::string>& command,
                       const std::function<Invocation()>& read_options) {
  const int status = exit_status([&](Console& console) {
    Invocation invocation = read_options();
    UserParts& user = invocation.options.user;
    user.has_model = user.has_data = user.is_program = true;
    invocation.options.job.has_user_code = true;
    return perform(std::move(invocation), command, console);
  });
  // The program's own handlers have run in its workers.
  std::fflush(nullptr);
  std::_Exit(status);
}

}  // namespace abreast::engine
