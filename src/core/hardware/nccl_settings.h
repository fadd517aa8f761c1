#pragma once

#include "base/environment.h"
#include "base/file.h"

namespace abreast::engine {

// The NCCL_ settings of the user and of the site, as NCCL itself finds them: a variable wins over
// the user's file (NCCL_CONF_FILE, or else ~/.nccl.conf), and that over /etc/nccl.conf. Whatever
// Abreast sets is a variable, and so must leave all of these alone.
Variables nccl_settings(const Variables& variables, const Path& root = "/");

}  // namespace abreast::engine
