#pragma once

#include "health/journal.h"
#include "worker/job.h"
#include "worker/own_code.h"

// Matches data with a model, where either is a program's own.
namespace abreast {

// The first samples, in their own types. Labels that are whole numbers are int64.
Portion example_of(const DataSource& files);

// A module's inputs have no names, so they take those that its files were given.
void name_inputs(const std::optional<DataSource>& files, keras::Architecture& architecture);

std::vector<keras::InputData> describe_inputs(const Portion& example);
void describe_labels(const Portion& example, std::vector<HeadSpec>& heads);

// Takes the last fraction of the samples away, and returns them.
Source split_off(Source& source, double fraction);

// Gives them the types and shapes that the graph takes, or says why it cannot.
void conform_inputs(Tensors& inputs, const Graph& graph, int64_t length = 0);
// From now on the source gives what this graph and objective take, or says why it cannot.
void conform(Source& source, const Graph& graph, const Objective* objective);

// Of the longest that the graph takes, the part that the samples have on average.
double mean_fullness(const Source& source, const Graph& graph);

// For data whose batches the supervisor could not know.
void take_batch_size(Job& job, int64_t size);
// For data that comes in batches.
int64_t count_samples(const Source& source, Journal& journal);

}  // namespace abreast
