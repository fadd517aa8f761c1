#pragma once

#include "agent/run/preparation.h"
#include "agent/run/run_folder.h"

namespace abreast::engine {

// Throws if training into this folder could replace one of the job's inputs or a user's own file,
// or leave an earlier model beside the classes and columns of the new one.
void check_out(const RunFolder& folder, const PreparedJob& prepared);

}  // namespace abreast::engine
