#pragma once

#include "worker/job.h"
#include "worker/own_code.h"
#include "worker/worker.h"

namespace abreast {

// Plans, trains, evaluates or runs a model, as the job says.
void run_job(const Job& job, Worker& worker);

// The same with a program's own parts. After training it returns the file of trained weights, open
// in the lead alone, or nothing if the job was stopped first.
std::optional<Descriptor> run_own_job(const Job& job, Worker& worker, const OwnCode& own);

}  // namespace abreast
