#include "core/plan/layouts.h"

#include <algorithm>
#include <set>

namespace abreast::engine {
namespace {

using Groups = std::vector<Group>;

void add_every_layout(const Group& unused, Groups& so_far, std::set<Groups>& found) {
  for (unsigned subset = 1; subset < 1U << unused.size(); ++subset) {
    Group taken;
    Group left;
    for (size_t i = 0; i < unused.size(); ++i) {
      ((subset >> i & 1U) != 0 ? taken : left).push_back(unused[i]);
    }
    so_far.push_back(taken);
    found.insert(so_far);
    add_every_layout(left, so_far, found);
    so_far.pop_back();
  }
}

// Orders the devices from the first one on, always along the fastest link to one not yet visited.
Group chain_by_links(const Network& network, Group devices) {
  for (auto next = devices.begin() + 1; next < devices.end(); ++next) {
    const auto nearest = std::ranges::max_element(next, devices.end(), {}, [&](int device) {
      return network.link(next[-1], device).bytes_per_second;
    });
    std::rotate(next, nearest, nearest + 1);
  }
  return devices;
}

void add_grids(const Group& chain, std::set<Groups>& found) {
  for (const int64_t stages : geometric_sizes(std::ssize(chain))) {
    Groups replicas_together(stages);
    Groups stages_together(stages);
    for (int64_t i = 0; i < std::ssize(chain); ++i) {
      replicas_together[i * stages / std::ssize(chain)].push_back(chain[i]);
      stages_together[i % stages].push_back(chain[i]);
    }
    found.insert({replicas_together, stages_together});
  }
}

// Every size of a geometric series, and each at which the kind of device changes.
std::set<int64_t> subset_sizes(const CostModel& model, const Group& order) {
  const std::vector<int64_t> rungs = geometric_sizes(std::ssize(order));
  std::set<int64_t> sizes(rungs.begin(), rungs.end());
  const auto kind = [&](int64_t i) { return model.profile().devices[order[i]].kind; };
  for (int64_t i = 1; i < std::ssize(order) && sizes.size() < 2 * rungs.size(); ++i) {
    if (kind(i) != kind(i - 1) || i < 8) sizes.insert(i);
  }
  return sizes;
}

void add_likely_layouts(const CostModel& model, Group fastest_first, std::set<Groups>& found) {
  const Load everything{.nodes = {0, model.node_count()}};
  const int64_t share = divide_up(model.request().batch_size, std::ssize(fastest_first));
  std::ranges::stable_sort(fastest_first, {},
                           [&](int device) { return model.seconds(device, everything, share); });
  const Group chain = chain_by_links(model.network(), fastest_first);
  for (const Group& order : {fastest_first, chain}) {
    for (const int64_t size : subset_sizes(model, order)) {
      const std::set<int> chosen(order.begin(), order.begin() + size);
      Group subset = chain;
      std::erase_if(subset, [&](int device) { return !chosen.contains(device); });
      add_grids(subset, found);
    }
  }
  const int roomiest = std::ranges::max(chain, {}, [&](int id) { return model.budget(id); });
  found.insert(Groups{Group{roomiest}});
}

}  // namespace

std::vector<int64_t> geometric_sizes(int64_t limit) {
  std::vector<int64_t> rungs;
  for (int64_t power = 1; power < limit; power *= 2) {
    rungs.push_back(power);
    if (power > 1 && power + power / 2 < limit) rungs.push_back(power + power / 2);
  }
  rungs.push_back(limit);
  return rungs;
}

std::vector<Layout> free_layouts(const CostModel& model) {
  const bool shares_are_pinned = !model.request().shares.empty();
  Group devices;
  std::set<Groups> found;
  for (int id = 0; id < std::ssize(model.profile().devices); ++id) {
    if (!model.profile().devices[id].is_all_cores) {
      devices.push_back(id);
    } else if (!shares_are_pinned) {
      found.insert(Groups{{id}});
    }
  }
  if (Groups so_far; shares_are_pinned) {
    found.insert(Groups{devices});
  } else if (devices.size() <= 4) {
    add_every_layout(devices, so_far, found);
  } else {
    add_likely_layouts(model, devices, found);
  }
  std::vector<Layout> layouts;
  for (const Groups& groups : found) {
    if (std::ssize(groups) <= model.node_count()) layouts.push_back({groups});
  }
  return layouts;
}

}  // namespace abreast::engine
