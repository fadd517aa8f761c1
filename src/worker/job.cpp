#include "worker/job.h"

#include "base/text.h"

namespace abreast {

void check_position(int64_t steps, int64_t last_step, const std::string& folder) {
  if (steps <= last_step) return;
  throw bad_input("the run in {} has taken {} already, and this command asks for {}", folder,
                  format_count(steps, "step"), last_step)
      .with_hint("ask for more --epochs or --steps, or add --overwrite to start afresh");
}

}  // namespace abreast
