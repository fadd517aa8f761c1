#pragma once

#include "common/commands.h"

namespace recipes::detect {

abreast::Command anchors_command();
abreast::Command train_command();
abreast::Command evaluate_command();
abreast::Command predict_command();
abreast::Command export_command();

}  // namespace recipes::detect
