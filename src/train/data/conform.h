#pragma once

#include "core/job/heartbeat.h"
#include "core/job/job.h"
#include "train/data/source.h"
#include "train/model/architecture.h"

// Matches data with a model, where either is a program's own.
namespace abreast::engine {

// The first samples, in their own types. Labels that are whole numbers are int64.
Batch example_of(const DataSource& files);

// A module's inputs have no names, so they take those that its files were given.
void name_inputs(const std::optional<DataSource>& files, Architecture& architecture);

std::vector<InputData> describe_inputs(const Batch& example);
void describe_labels(const Batch& example, std::vector<HeadSpec>& heads);

// Takes the last fraction of the samples away, and returns them.
Source split_off(Source& source, double fraction);

// Gives them the types and shapes that the graph takes, or says why it cannot.
void conform_inputs(Tensors& inputs, const Graph& graph, int64_t length = 0);
// From now on the source gives what this graph and objective take, or says why it cannot.
void conform(Source& source, const Graph& graph, const Objective* objective);

// The samples' mean length, as a fraction of the longest that the graph takes.
double mean_fullness(const Source& source, const Graph& graph);

// Counts the samples of data that comes in whole batches.
int64_t count_samples(const Source& source, Heartbeat& heartbeat);

}  // namespace abreast::engine
