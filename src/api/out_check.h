#pragma once

#include "api/preparation.h"
#include "api/run_folder.h"

namespace abreast {

// Throws if training into this folder could replace one of the job's inputs or a user's own file,
// or leave an earlier model beside the classes and columns of the new one.
void check_out(const RunFolder& folder, const PreparedJob& prepared);

}  // namespace abreast
