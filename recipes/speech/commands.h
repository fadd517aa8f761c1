#pragma once

#include "common/commands.h"

namespace recipes::speech {

abreast::Command train_command();
abreast::Command evaluate_command();
abreast::Command transcribe_command();

}  // namespace recipes::speech
