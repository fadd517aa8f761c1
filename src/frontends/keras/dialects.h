#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/json.h"

// Between the descriptions of Keras 2 and Keras 3. All else here knows only the latter.
namespace abreast::engine::keras {

// A model from Keras 2, or from a legacy file of Keras 3, in the form of a .keras file of Keras 3.
Json upgrade_model(Json model, bool is_from_keras_2);
// The same for the arguments of compile(), which a legacy file has as its training_config.
Json upgrade_compilation(Json arguments);

// Keras 2's hard_sigmoid is 0.2 x + 0.5 between 0 and 1, and Keras 3's is x / 6 + 0.5. The old one
// is upgraded to this activation, which is two layers.
const Json& old_hard_sigmoid();
bool has_old_hard_sigmoid(const Json& model);

// For tf-keras. Throws if that cannot express the model.
Json downgrade_model(Json model);
Json downgrade_compilation(Json arguments);

// An operation, and the function that Keras 2 records for it.
struct Translation {
  std::string_view class_name;
  std::string_view function;
  bool has_two_operands = false;
};
inline constexpr std::array kTranslations{
    Translation{"Add", "math.add", true},
    Translation{"Add", "__operators__.add", true},
    Translation{"Subtract", "math.subtract", true},
    Translation{"Multiply", "math.multiply", true},
    Translation{"TrueDivide", "math.truediv", true},
    Translation{"Divide", "math.divide", true},
    Translation{"Power", "math.pow", true},
    Translation{"Maximum", "math.maximum", true},
    Translation{"Minimum", "math.minimum", true},
    Translation{"NotEqual", "math.not_equal", true},
    Translation{"LogicalOr", "math.logical_or", true},
    Translation{"Absolute", "math.abs"},
    Translation{"Any", "math.reduce_any"},
    Translation{"Exp", "math.exp"},
    Translation{"ExpandDims", "expand_dims"},
    Translation{"Log", "math.log"},
    Translation{"Max", "math.reduce_max"},
    Translation{"Mean", "math.reduce_mean"},
    Translation{"Negative", "math.negative"},
    Translation{"Sqrt", "math.sqrt"},
    Translation{"Square", "math.square"},
    Translation{"Squeeze", "compat.v1.squeeze"},
    Translation{"Sum", "math.reduce_sum"},
};

}  // namespace abreast::engine::keras
