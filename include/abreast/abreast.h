#pragma once

// Trains a model on all of a machine's devices, or a cluster's. See docs/cpp.md.

#include <abreast/command.h>
#include <abreast/model.h>
#include <abreast/text_files.h>
#include <abreast/trainer.h>
#include <abreast/weights.h>
