#pragma once

// This header includes the whole API, which trains a model on all the devices of a machine or a
// cluster. See docs/cpp.md.

#include <abreast/command.h>
#include <abreast/model.h>
#include <abreast/text_files.h>
#include <abreast/trainer.h>
#include <abreast/weights.h>
