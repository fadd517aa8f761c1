#include "agent/supervisor/view.h"

#include <gtest/gtest.h>

namespace abreast::engine::testing {
namespace {

View with_members(View view, const std::set<int>& tasks, int chief) {
  std::map<int, Endpoint> members;
  for (const int task : tasks) members[task] = {};
  view.propose(members, chief);
  return view;
}

std::set<int> tasks_of(unsigned bits) {
  std::set<int> tasks;
  for (int task = 0; bits >> task != 0; ++task) {
    if ((bits >> task & 1) != 0) tasks.insert(task);
  }
  return tasks;
}

TEST(View, GivesATieToTheChief) {
  const View view = with_members({}, {0, 1, 2, 3}, 2);
  EXPECT_TRUE(view.is_majority({2, 3}));
  EXPECT_FALSE(view.is_majority({0, 1}));
  EXPECT_TRUE(view.is_majority({0, 1, 3}));
  EXPECT_FALSE(view.is_majority({2, 7, 8}));
}

TEST(View, CountsNoTaskThatHasLeft) {
  View view = with_members({}, {0, 1}, 0);
  EXPECT_FALSE(view.is_majority({1}));
  view.remove(0);
  EXPECT_TRUE(view.is_majority({1}));
}

// For every change among five tasks, and every partition while its news is on the way.
TEST(View, NeverGivesTwoSidesAMajority) {
  constexpr unsigned kAll = 31;
  for (unsigned old_bits = 1; old_bits <= kAll; old_bits += 2) {
    const View before = with_members({}, tasks_of(old_bits), 0);
    for (unsigned new_bits = 1; new_bits <= kAll; ++new_bits) {
      const View during = with_members(before, tasks_of(new_bits), *tasks_of(new_bits).begin());
      View after = during;
      after.commit();
      for (unsigned side = 0; side <= kAll; ++side) {
        if (!during.is_majority(tasks_of(side))) continue;
        for (const View& other : {before, during, after})
          ASSERT_FALSE(other.is_majority(tasks_of(kAll & ~side))) << old_bits << ' ' << new_bits;
      }
    }
  }
}

}  // namespace
}  // namespace abreast::engine::testing
