#pragma once

// Where the ranks of a torch.distributed job run, and the variables that torchrun would give them.

#include "agent/run/preparation.h"

namespace abreast::engine {

struct RankLayout {
  std::vector<Device> devices;  // that this host offers
  int local_size = 1;
  int hosts = 1;
  int host_rank = 0;
  Endpoint master;
  std::string run_id = "none";
  std::optional<std::string> visible_gpus;  // if --devices has chosen
  bool pins_cores = false;

  int rank(int local_rank) const { return host_rank * local_size + local_rank; }
  Variables variables(int local_rank, int restarts, int max_restarts) const;
};

// torchrun's own flags, which set Options::torchrun.
std::vector<Option> torchrun_options();
bool has_torchrun_options(const Options& options);
// Throws if any option is one that only Abreast's own jobs can follow.
void refuse_other_options(const Options& options);

RankLayout lay_out_ranks(const Options& options, const Environment& environment);

// Runs the link test on this host's devices, and returns the first route that passes. `backend` is
// what the script has asked PyTorch for.
Route find_route(const RankLayout& layout, const std::string& backend, const Options& options,
                 const Environment& environment);

}  // namespace abreast::engine
