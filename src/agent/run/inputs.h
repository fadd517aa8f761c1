#pragma once

#include "agent/run/options.h"

namespace abreast::engine {

// A job's files, open, and checked as far as can be without the model's layers.
struct Inputs {
  Files files;
  std::vector<Descriptor> descriptors;
  std::vector<Path> paths;
  std::vector<std::string> columns;  // the names of a table's inputs, if they are known
};

Inputs open_inputs(Task task, const Options& options);

// The class list that lies beside the job's trained weights, or an empty one.
std::vector<std::string> saved_classes(const Options& options);

}  // namespace abreast::engine
