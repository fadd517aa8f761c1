#pragma once

#include <map>

#include "core/job/config.h"
#include "frontends/keras/architecture.h"
#include "frontends/keras/archive.h"
#include "train/optim/optimizer.h"

// Which array of a file is which weight, in each of the ways that Keras has had.
namespace abreast::engine::keras {

struct StoredArray {
  std::shared_ptr<const Hdf5Reader> file;
  std::string path;
};
using WeightSources = std::map<ParameterId, StoredArray>;

// Of the archive that the architecture was read from. Throws unless it has them all, in their
// shapes.
WeightSources find_weights(const Archive& archive, const StoredArchitecture& architecture);

// Whether the array is there, and has the parameter's shape.
bool fits(const StoredArray& array, const Parameter& parameter);

// The weights of each of the outermost layers that has any, in the order of a legacy file.
std::vector<std::vector<DeclaredWeight>> in_legacy_order(const StoredArchitecture& architecture);

// What a legacy file has: each layer with weights, and the paths of those.
std::vector<std::pair<std::string, std::vector<std::string>>> legacy_layers(const Archive& archive);

// A path of Keras 3 as this archive spells it.
std::string respell(const Archive& archive, const std::string& path);

// What Keras would leave out or merge lies under these, by the path that it would have. A file from
// Python may have the first, and is read. Abreast writes the second, and only Python reads that.
inline constexpr std::string_view kGiven = "given/";
inline constexpr std::string_view kLast = "last/";

struct Slot {
  int index = 0;
  ParameterId parameter = 0;
  // Adafactor stores the means over each of a matrix's axes too, or else zeros.
  std::optional<int64_t> mean_axis;

  Shape stored_shape(const Graph& graph) const;
};
bool fits_legacy_file(const OptimizerSpec& optimizer);
// An optimizer's state, in the order in which it is stored.
std::vector<Slot> slots_in_order(const StoredArchitecture& architecture,
                                 const OptimizerSpec& optimizer, bool is_old_optimizer);

struct StoredState {
  int64_t iterations = 0;
  std::optional<LossScale> loss_scale;
  std::vector<std::pair<Slot, StoredArray>> slots;
  std::string warning;  // if the archive has state that does not fit
};
StoredState find_optimizer_state(const Archive& archive, const StoredArchitecture& architecture,
                                 const OptimizerSpec& optimizer);

}  // namespace abreast::engine::keras
