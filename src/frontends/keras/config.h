#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json.h"

// The JSON in which Keras 3 describes a model.
namespace abreast::engine::keras {

// The class that Keras wraps around an optimizer for float16.
inline constexpr const char* kScaler = "LossScaleOptimizer";

bool is_model(const Json& layer);
bool is_operation(const Json& layer);
std::string name_of(const Json& layer);

// Calls visit(layer) for each layer within a model or a wrapper, and then for those within that.
void for_each_layer(const Json& holder, const std::function<void(const Json&)>& visit);
void for_each_layer(Json& holder, const std::function<void(Json&)>& visit);

// Moves an option, if it is there, to another key.
void rename(Json& config, const char* from, const char* to);

// Whether it is ["layer", call, output], as Keras names a tensor.
bool is_reference(const Json& value);

// One output of one call of a layer.
struct Reference {
  std::string layer;
  int64_t call = 0;
  int64_t output = 0;
  std::string key;  // if it stands in a dictionary
};

// Those in a structure of lists and dictionaries, in the order that Keras flattens it.
std::vector<Reference> references_in(const Json& value);
Json tensor_from(const Reference& reference);

// Where a Keras 3 file keeps the weights of each of a model's layers, from the model's own group
// on.
std::vector<std::string> groups_of(const Json& layers);

// Marks these layers, named as select_layers() has them, as not trainable.
void freeze(Json& model, const std::vector<std::string>& layers);

}  // namespace abreast::engine::keras
