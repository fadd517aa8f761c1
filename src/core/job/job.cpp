#include "core/job/job.h"

#include <algorithm>

#include "base/text.h"

namespace abreast::engine {

int64_t TrainingConfig::last_step(int64_t steps_per_pass) const {
  const int64_t whole =
      (epochs ? *epochs - initial_epoch : 1) * steps_per_epoch.value_or(steps_per_pass);
  return epochs ? std::min(whole, steps.value_or(whole)) : steps.value_or(whole);
}

bool Job::was_given(std::string_view option) const {
  return std::ranges::count(given, option) > 0;
}

int64_t Job::batch_size() const {
  return data.batch_size.value_or(trains() ? DataConfig::kTrainingBatch
                                           : DataConfig::kInferenceBatch);
}

int64_t Job::micro_batch_size() const {
  if (attempt.micro_batch_size > 0) return attempt.micro_batch_size;
  return devices.micro_batches && data.batch_size
             ? divide_up(*data.batch_size, *devices.micro_batches)
             : 0;
}

void Job::settle_batch_size(int64_t size) {
  if (was_given("batch-size") && batch_size() != size)
    throw bad_input("--batch-size is {}, but the data comes in batches of {}", batch_size(), size);
  data.batch_size = size;
}

void check_position(int64_t steps, int64_t last_step, const std::string& folder) {
  if (steps <= last_step) return;
  throw bad_input("the run in {} has taken {} already, and this command asks for {}", folder,
                  format_count(steps, "step"), last_step)
      .with_hint("ask for more --epochs or --steps, or add --overwrite to start afresh");
}

}  // namespace abreast::engine
