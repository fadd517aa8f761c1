#include "core/report/division.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/text.h"

namespace abreast::engine {
namespace {

double total_of(const std::vector<WholeOperator>& entries, double WholeOperator::* cost) {
  return std::transform_reduce(entries.begin(), entries.end(), 0.0, std::plus(), std::mem_fn(cost));
}

}  // namespace

void Division::add(const WholeOperator& entry) {
  const auto known = std::ranges::find_if(undivided, [&](const WholeOperator& other) {
    return other.name == entry.name && other.source == entry.source;
  });
  if (known == undivided.end()) {
    undivided.push_back(entry);
    return;
  }
  known->flops += entry.flops;
  known->gathered_bytes += entry.gathered_bytes;
}

double Division::whole_flops() const {
  return total_of(undivided, &WholeOperator::flops);
}

double Division::gathered_bytes() const {
  return total_of(undivided, &WholeOperator::gathered_bytes);
}

double Division::divided_fraction() const {
  const double total = divided_flops + whole_flops();
  return total > 0 ? divided_flops / total : 1;
}

std::vector<WholeOperator> Division::costliest(size_t count) const {
  // A device does roughly this many operations while one byte crosses a link.
  constexpr double kFlopsPerByte = 100;
  std::vector<WholeOperator> entries = undivided;
  std::ranges::stable_sort(entries, std::greater(), [](const WholeOperator& entry) {
    return entry.flops + kFlopsPerByte * entry.gathered_bytes;
  });
  entries.resize(std::min(count, entries.size()));
  for (WholeOperator& entry : entries) {
    entry.flops /= static_cast<double>(steps);
    entry.gathered_bytes /= static_cast<double>(steps);
  }
  return entries;
}

std::vector<std::string> describe_division(const Division& division) {
  const double flops =
      (division.divided_flops + division.whole_flops()) / static_cast<double>(division.steps);
  std::vector<std::string> lines{
      fmt::format("{}% of the product work in your code was divided among the devices",
                  std::floor(100 * division.divided_fraction()))};
  for (const WholeOperator& entry : division.costliest(3)) {
    std::vector<std::string> costs;
    if (entry.flops > 0)
      costs.push_back(fmt::format("{:.2g}% of the products", 100 * entry.flops / flops));
    if (entry.gathered_bytes > 0)
      costs.push_back(format_bytes(std::llround(entry.gathered_bytes)) + " gathered in each step");
    lines.push_back(fmt::format("{} ran whole{}{}: {}", entry.name,
                                entry.source.empty() ? "" : " at ", entry.source,
                                fmt::join(costs, ", and ")));
  }
  return lines;
}

}  // namespace abreast::engine
