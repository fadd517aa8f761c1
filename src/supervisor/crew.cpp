#include "supervisor/crew.h"

#include <sys/wait.h>

#include <algorithm>

#include "base/text.h"
#include "worker/ticket.h"

namespace abreast {

Crew::Crew(const Provisions& provisions, int task, Job job,
           const std::vector<std::string>& environment)
    : host_(provisions.host), memory_kills_(host_.out_of_memory_kills()) {
  const Files given = std::exchange(job.files, provisions.files);
  job.files.checkpoint = given.checkpoint;
  job.files.predictions = given.predictions;
  const Descriptor job_file = anonymous_file("abreast-job");
  write_at(job_file.get(), 0, encode(job), "the job");
  std::vector shared{job_file.get(), given.checkpoint.descriptor, given.predictions.descriptor};
  std::erase(shared, -1);
  const Descriptor common = anonymous_file("abreast-shared");
  shared.push_back(common.get());
  for (const Descriptor& file : provisions.descriptors) shared.push_back(file.get());

  for (int id = 0; id < std::ssize(job.roster.posts); ++id) {
    if (job.roster.posts[id].task != task) continue;
    auto [ours, theirs] = make_socket_pair();
    const Descriptor journal = Journal::make_file();
    const Ticket ticket{id, job_file.get(), theirs.get(), journal.get(), common.get()};
    const Device& device = job.roster.posts[id].device;
    ProcessSpec spec{provisions.worker_command, environment, device.cores, shared};
    if (device.is_gpu()) {
      const std::string setting = own_gpu_first(provisions.visible_gpus, device.gpu);
      spec.environment.push_back(setting);
      spec.environment.push_back(Ticket::kSpare + setting);
    } else if (job.task != Task::survey_gpus) {
      spec.environment.emplace_back("CUDA_VISIBLE_DEVICES=");  // for a script that asks
    }
    // Or each Python worker, and each restart, would walk a set of strings in an order of its own.
    const char* hash_seed = std::getenv("PYTHONHASHSEED");
    if (hash_seed == nullptr || !parse_number<int64_t>(hash_seed))
      spec.environment.emplace_back("PYTHONHASHSEED=0");
    spec.environment.push_back(fmt::format("{}={}", Ticket::kVariable, ticket.text()));
    spec.descriptors.insert(spec.descriptors.end(), {theirs.get(), journal.get()});
    members_.emplace_back(id, std::move(ours), journal.get(), spec);
  }
}

void Crew::add_interests(std::vector<pollfd>& interests) const {
  for (const Member& member : members_) interests.push_back(member.line.interest());
}

Vitals Crew::sample(Member& member) {
  Vitals vitals = member.journal.read();
  const Process::Activity activity = member.process.activity();
  vitals.process = member.process.pid();
  vitals.is_stopped = activity.is_stopped;
  // While it loads its libraries it cannot speak for itself, so the kernel's figures do.
  if (vitals.heartbeats == 0) {
    vitals.heartbeats = activity.is_stopped ? member.early_beats : --member.early_beats;
    vitals.progress = -activity.work;
  }
  return vitals;
}

std::vector<News> Crew::collect(Seconds now) {
  constexpr Seconds kBetweenSamples{0.2};
  std::vector<News> said;
  bool is_sample_due = now >= next_sample_;
  for (Member& member : members_) {
    // In this order: if it has ended, all that it said is in the socket by now.
    const std::optional<int> status = member.process.poll();
    member.line.pump();
    while (const std::optional<std::string> frame = member.line.next()) {
      Said news{.worker = member.id};
      news.message = decode_message(*frame);
      is_sample_due |= std::holds_alternative<Failed>(news.message) ||
                       std::holds_alternative<Finished>(news.message);
      said.emplace_back(std::move(news));
    }
    if (!status || std::exchange(member.is_mourned, true)) continue;
    const bool was_killed = WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL;
    said.emplace_back(
        Died{member.id, *status, was_killed && host_.out_of_memory_kills() > memory_kills_});
    is_sample_due = true;
  }
  if (!is_sample_due) return said;
  next_sample_ = now + kBetweenSamples;
  std::vector<News> news;
  news.reserve(members_.size() + said.size());
  for (Member& member : members_) news.emplace_back(Sampled{member.id, sample(member)});
  std::ranges::move(said, std::back_inserter(news));
  return news;
}

void Crew::tell(int worker, const Order& order) {
  const auto member = std::ranges::find(members_, worker, &Member::id);
  if (member != members_.end()) member->line.send(encode(order));
}

void Crew::kill() {
  for (Member& member : members_) member.process.kill();
}

std::vector<int> Crew::survivors() {
  std::vector<int> ids;
  for (Member& member : members_) {
    if (!member.process.poll()) ids.push_back(member.id);
  }
  return ids;
}

Message run_errand(const std::vector<std::string>& worker_command, Job job, Seconds deadline,
                   Waiting& waiting) {
  job.roster.posts.resize(1);
  Crew crew({.worker_command = worker_command}, 0, std::move(job), {});
  std::optional<News> outcome;
  for (const Seconds end = waiting.now() + deadline;
       !outcome && waiting.now() < end && !waiting.stop_request();) {
    std::vector<pollfd> interests;
    crew.add_interests(interests);
    waiting.for_any(interests);
    for (News& news : crew.collect(waiting.now())) {
      if (!outcome && !std::holds_alternative<Sampled>(news)) outcome = std::move(news);
    }
  }
  crew.kill();
  for (const Seconds end = waiting.now() + Seconds(2);
       !crew.survivors().empty() && waiting.now() < end;) {
    waiting.for_any();
  }
  waiting.throw_if_interrupted();
  if (!outcome) {
    throw Error(Failure::device, "there was no answer within {}", format_seconds(deadline.count()));
  }
  if (const auto* died = std::get_if<Died>(&*outcome)) {
    throw Error(Failure::device, "the worker {}", describe_end(died->wait_status));
  }
  Message& answer = std::get<Said>(*outcome).message;
  if (const auto* failed = std::get_if<Failed>(&answer)) {
    throw Error(failed->failure, "{}", failed->message);
  }
  return std::move(answer);
}

}  // namespace abreast
