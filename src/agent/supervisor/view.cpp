#include "agent/supervisor/view.h"

#include <algorithm>

namespace abreast::engine {

bool View::is_majority(const std::set<int>& tasks) const {
  return std::ranges::all_of(electorates, [&](const Electorate& electorate) {
    const auto votes =
        2 * std::ranges::count_if(electorate.tasks, [&](int task) { return tasks.contains(task); });
    const auto size = std::ssize(electorate.tasks);
    return votes > size || (votes == size && tasks.contains(electorate.chief));
  });
}

void View::propose(std::map<int, Endpoint> next, int chief) {
  ++number;
  members = std::move(next);
  Electorate& electorate = electorates.emplace_back(Electorate{.chief = chief});
  for (const auto& [task, endpoint] : members) electorate.tasks.push_back(task);
}

void View::commit() {
  ++number;
  electorates.erase(electorates.begin(), electorates.end() - 1);
}

void View::remove(int task) {
  if (members.erase(task) == 0) return;
  ++number;
  for (Electorate& electorate : electorates) std::erase(electorate.tasks, task);
  std::erase_if(electorates, [](const Electorate& each) { return each.tasks.empty(); });
  for (Electorate& electorate : electorates) {
    if (electorate.chief == task) electorate.chief = electorate.tasks.front();
  }
}

}  // namespace abreast::engine
