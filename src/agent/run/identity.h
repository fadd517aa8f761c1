#pragma once

#include "agent/run/options.h"
#include "base/facts.h"

namespace abreast::engine {

// What a checkpoint must share with the command that goes on from it: all that decides which
// samples make a step, and what is computed from them. This reads every input file once.
Facts run_facts(const Options& options, const Files& files);

RunDetails run_details(const Options& options);

// What all hosts must agree on: the run's facts, and every other option that is not about one host.
Facts job_facts(Facts facts, const Job& job, int tasks);

}  // namespace abreast::engine
