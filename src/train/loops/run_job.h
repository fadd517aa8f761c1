#pragma once

#include <functional>
#include <optional>

#include "train/data/job_data.h"

namespace abreast::engine {

// Makes the model of a job. It may ask the data for its shapes and its length.
using FrontEnd = std::function<ModelSpec(const Job&, const JobData&)>;

// Where a prediction's outputs go: into the job's file, or to the hooks of the data's batches.
enum class OutputSink { file, hooks };

// Plans, trains, evaluates or predicts, as the job says. After training it returns the file of
// trained weights, which is open in the leader alone, or nothing if the job was stopped first.
std::optional<Descriptor> run_job(Job job, Worker& worker, const FrontEnd& front_end,
                                  UserData user_data = {}, OutputSink sink = OutputSink::file);

}  // namespace abreast::engine
