#pragma once

#include <string>
#include <vector>

namespace abreast::engine {

// The cost of an operator that every device ran on the whole batch, at one place in a user's code.
struct WholeOperator {
  std::string name;
  std::string source;  // a file and a line, or an autograd node; empty if neither is known
  double flops = 0;    // of its products
  double gathered_bytes = 0;
};

// How the work of a user's code was divided among the devices, summed over some steps.
struct Division {
  int64_t steps = 0;
  double divided_flops = 0;
  std::vector<WholeOperator> undivided;

  void add(const WholeOperator& entry);
  double whole_flops() const;
  double gathered_bytes() const;
  // Of the products' work. It is 1 if there were none.
  double divided_fraction() const;
  // The costliest operators, with their costs for one step.
  std::vector<WholeOperator> costliest(size_t count) const;
};

// One line for the summary, and then one for each of the costliest operators.
std::vector<std::string> describe_division(const Division& division);

}  // namespace abreast::engine
