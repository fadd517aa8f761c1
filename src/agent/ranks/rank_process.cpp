#include "agent/ranks/rank_process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "agent/run/outer_options.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

Variables with_watch(const RankProcess::Spec& spec, int pipe) {
  Variables variables = spec.variables;
  const char* path = std::getenv("PYTHONPATH");
  variables["PYTHONPATH"] =
      spec.folder.string() + (path != nullptr && *path != 0 ? fmt::format(":{}", path) : "");
  Json to_restore = Json::object();
  for (const auto& [name, value] : variables) {
    const char* original = std::getenv(name.c_str());
    if ((spec.is_tentative && name != kOuterVariable) || name == "PYTHONPATH")
      to_restore[name] = {value, original != nullptr ? Json(original) : Json()};
  }
  variables[kRankVariable] = to_line({{"pipe", shared_path(pipe)}, {"to_restore", to_restore}});
  return variables;
}

// This process has no other thread, so the child may do more than system calls.
pid_t start(std::vector<std::string> command, const Variables& variables) {
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  const pid_t parent = getpid();
  if (const pid_t started = check_system(fork(), "fork"); started != 0) return started;
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent)
    execvp(arguments.front(), arguments.data());
  fmt::print(stderr, "error: cannot run {}: {}\n", command.front(), errno_text());
  note_outer_status(static_cast<int>(Failure::input));
  _exit(EXIT_FAILURE);
}

}  // namespace

RankProcess::RankProcess(const Spec& spec)
    : rank_(spec.rank), stack_file_(spec.folder / fmt::format("stack-{}", spec.rank)) {
  fcntl(pipe_.first.get(), F_SETPIPE_SZ, 1 << 20);  // so that it need be read only now and then
  process_.emplace(start(spec.command, with_watch(spec, pipe_.second.get())));
}

bool RankProcess::read(CallLog& log) {
  std::array<char, 1 << 14> buffer{};
  for (ssize_t size = 0; (size = ::read(pipe_.first.get(), buffer.data(), buffer.size())) > 0;)
    unread_.append(buffer.data(), size);
  size_t begin = 0;
  for (size_t end = 0; (end = unread_.find('\n', begin)) != std::string::npos; begin = end + 1)
    take(std::string_view(unread_).substr(begin, end - begin), log);
  unread_.erase(0, begin);
  return begin > 0;
}

void RankProcess::take(std::string_view text, CallLog& log) {
  const Json message = parse_json(text, "a rank's message");
  const auto kind = message.at(0).get<std::string>();
  if (kind == "joins") {
    backend_ = message.at(1).get<std::string>();
    python_ = message.at(2).get<pid_t>();
  } else if (kind == "calls") {
    line_ = printable(message.at(4).get<std::string>());
    log.begin(rank_, message.at(1), {message.at(2), std::nullopt, message.at(3), line_});
  } else if (kind == "returns") {
    log.end(rank_, message.at(1), message.at(2), message.at(3));
  } else if (kind == "moves") {
    if (!raised_at_) line_ = printable(message.at(1).get<std::string>());
    log.note_count(rank_, message.at(2));
  } else {
    raised_at_ = message.at(1).get<double>();
    line_ = printable(message.at(2).get<std::string>());
  }
}

bool RankProcess::is_frozen() const {
  return state_of(pid()) == 'T';
}

// A shell that is still running has not let go of its Python's number.
void RankProcess::signal(int number) {
  if (!is_running()) return;
  kill(pid(), number);
  if (pid() != process_->pid() && number != SIGURG) kill(process_->pid(), number);
}

void RankProcess::pin(const std::vector<int>& cores) const {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  std::error_code gone;
  for (const auto& thread :
       std::filesystem::directory_iterator(fmt::format("/proc/{}/task", pid()), gone))
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof set, &set);
}

void RankProcess::ask_for_stack() {
  std::error_code absent;
  resize_file(stack_file_, 0, absent);
  if (python_) signal(SIGURG);
}

// Python's heading is left out, and so are the frames of sitecustomize.py.
std::string RankProcess::stack() const {
  std::string text;
  for (const std::string& frame : split(read_text(stack_file_).value_or(""), '\n')) {
    if (frame.starts_with("File ") &&
        frame.find(stack_file_.parent_path().string()) == std::string::npos)
      text += "\n    " + printable(frame);
  }
  return text;
}

}  // namespace abreast::engine
