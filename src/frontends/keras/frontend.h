#pragma once

#include "frontends/keras/custom_code.h"
#include "train/loops/run_job.h"

namespace abreast::engine::keras {

// The front end for the job's Keras file. `custom` runs the Python that the file refers to, and may
// be null. `objects` are those of that Python.
FrontEnd front_end(const CustomCode* custom = nullptr, ObjectState objects = {});

}  // namespace abreast::engine::keras
