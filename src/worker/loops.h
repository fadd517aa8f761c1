#pragma once

// The loops over a data set. Every worker of the plan runs the same one.

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "worker/model_part.h"
#include "worker/pace.h"
#include "worker/rebalancing.h"
#include "worker/tally.h"

namespace abreast {

class Loops {
 public:
  // `names` are the devices', by id.
  Loops(ModelPart& model, std::vector<std::string> names);

  ModelPart& model() const { return model_; }

  // The steps of one epoch, of which the worker may have taken some already.
  struct Pass {
    std::string title;
    Batches& batches;
    Range steps;
    const Objective* trained;  // null unless it trains
    Tally tally;
    std::function<at::Tensor(Extent, const ModelPart::Portions&)> take_step;
    double seconds = 0;
  };
  // Called after every step, with all workers' requests. It returns whether to go on.
  using Attend = std::function<bool(Requests)>;

  // Takes its steps up to `end`. These two return false or nothing if `attend` said to stop.
  bool run(Pass& pass, int64_t end, const Attend& attend);
  std::optional<Scores> validate(const Source& data, const Objective& objective,
                                 const std::string& title, const Attend& attend);
  // Waits for the scores of the steps so far, and checks them.
  void settle(Pass& pass);

  void evaluate(const Source& data, const Objective& objective);
  void predict(const Source& data, int64_t samples, const SharedFile& output);
  // For the data's own witnesses, with no file.
  void show(const Source& data);

 private:
  void pass_through(const Source& data,
                    const std::function<void(Extent, const ModelPart::Portions&)>& step);

  ModelPart& model_;
  Worker& worker_;
  Rebalancing rebalancing_;
  Pace pace_;
};

// Throws, in the step's name, if the tally has seen a loss that is not finite.
void check_loss(const Tally& tally, Worker& worker);

}  // namespace abreast
