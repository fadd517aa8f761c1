#include "train/layers/initializers.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_qr.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/random.h"

namespace abreast::engine {
namespace {

using Distribution = Initializer::Distribution;

struct Scaling {
  std::string_view family;
  double scale;
  std::string_view mode;
};

constexpr std::array kScalings{Scaling{"glorot", 1, "fan_avg"}, Scaling{"he", 2, "fan_in"},
                               Scaling{"lecun", 1, "fan_in"}};

Initializer variance_scaling(const Settings& settings, const Shape& shape, double scale,
                             std::string_view mode, std::string_view distribution) {
  // Cutting a normal off at two deviations shrinks its deviation to this.
  constexpr double kTruncatedDeviation = 0.8796256610342398;
  const auto count = static_cast<double>(element_count(shape));
  const bool is_matrix = shape.size() >= 2;
  const double fan_in = is_matrix ? count / static_cast<double>(shape.back()) : count;
  const double fan_out = is_matrix ? count / static_cast<double>(shape[shape.size() - 2]) : count;
  double fan = (fan_in + fan_out) / 2;
  if (mode != "fan_avg") fan = mode == "fan_in" ? fan_in : fan_out;
  if (scale <= 0) throw settings.unsupported("scale");
  const double deviation = std::sqrt(scale / fan);
  if (distribution == "uniform") return {Distribution::uniform, 0, std::numbers::sqrt3 * deviation};
  if (distribution == "untruncated_normal") return {Distribution::normal, 0, deviation};
  return {Distribution::truncated_normal, 0, deviation / kTruncatedDeviation};
}

Initializer read_distribution(Settings& settings, const Shape& shape) {
  const std::string kind = settings.kind();
  if (kind == "zeros" || kind == "ones") return {Distribution::constant, kind == "ones" ? 1.0 : 0};
  if (kind == "constant" && settings.numbers("value").shape.empty())
    return {Distribution::constant, settings.number("value", 0)};
  if (kind == "randomuniform") {
    const double low = settings.number("minval", -0.05);
    const double high = settings.number("maxval", 0.05);
    return {Distribution::uniform, (low + high) / 2, (high - low) / 2};
  }
  if (kind == "randomnormal" || kind == "truncatednormal") {
    return {kind == "randomnormal" ? Distribution::normal : Distribution::truncated_normal,
            settings.number("mean", 0), settings.number("stddev", 0.05)};
  }
  if ((kind == "orthogonal" || kind == "orthogonalinitializer") && shape.size() >= 2) {
    return {Distribution::orthogonal, 0, settings.number("gain", 1)};
  }
  if (kind == "variancescaling") {
    settings.allow_only("mode", {R"("fan_in")", R"("fan_out")", R"("fan_avg")"});
    settings.allow_only("distribution",
                        {R"("uniform")", R"("truncated_normal")", R"("untruncated_normal")"});
    return variance_scaling(settings, shape, settings.number("scale", 1),
                            settings.text("mode", "fan_in"),
                            settings.text("distribution", "truncated_normal"));
  }
  for (const auto& [family, scale, mode] : kScalings) {
    for (const std::string_view distribution : {"uniform", "normal"}) {
      if (kind != fmt::format("{}{}", family, distribution)) continue;
      return variance_scaling(settings, shape, scale, mode, distribution);
    }
  }
  return {Distribution::unknown};
}

// Box and Muller's transform.
double normal(const RandomKey& key, int64_t index) {
  return std::sqrt(-2 * std::log(key.uniform(2 * index))) *
         std::cos(2 * std::numbers::pi * key.uniform(2 * index + 1));
}

double draw(Distribution distribution, RandomKey key, int64_t index) {
  if (distribution == Distribution::uniform) return 2 * key.uniform(index) - 1;
  double value = normal(key, index);
  while (distribution == Distribution::truncated_normal && std::abs(value) > 2) {
    key = key.with("again");
    value = normal(key, index);
  }
  return value;
}

// Saxe, McClelland and Ganguli (2014). In float64, so that LAPACK's rounding, which depends on the
// processor and the number of threads, all but vanishes from the result.
void make_orthogonal(const at::Tensor& weights, double gain) {
  const at::Tensor matrix = weights.view({-1, weights.size(-1)});
  const at::Tensor tall = matrix.size(0) < matrix.size(1) ? matrix.t() : matrix;
  const auto [q, r] = at::linalg_qr(tall.to(at::kDouble));
  tall.copy_(q.mul(r.diagonal().sign()).mul(gain));
}

}  // namespace

Initializer read_initializer(Settings settings, const Shape& shape) {
  Initializer initializer = read_distribution(settings, shape);
  // It matters only if the weights have to be drawn.
  if (initializer.distribution == Distribution::unknown) return initializer;
  settings.skip({"input_axes", "output_axes"});
  if (settings.has("seed")) initializer.seed = settings.integer("seed");
  settings.finish();
  return initializer;
}

void initialize(const Parameter& parameter, uint64_t seed, const at::Tensor& out,
                int64_t first_column) {
  const auto& [distribution, center, scale, own_seed, ones] = parameter.initializer;
  const auto set_ones = [&] { out.view(-1).slice(0, ones.begin, ones.end).fill_(1); };
  if (distribution == Distribution::unknown) {
    throw bad_input("{} has no values, and its initializer is not supported", parameter.name);
  }
  if (distribution == Distribution::constant) {
    out.fill_(center);
    set_ones();
    return;
  }
  const RandomKey key = own_seed ? RandomKey(*own_seed) : RandomKey(seed).with(parameter.name);
  const bool orthogonal = distribution == Distribution::orthogonal;
  const int64_t width = out.size(-1);
  if (orthogonal && width != parameter.shape.back()) {  // each column depends on those before it
    const at::Tensor whole = at::empty(parameter.shape, at::kFloat);
    initialize(parameter, seed, whole);
    out.copy_(whole.narrow(-1, first_column, width));
    return;
  }
  auto* value = out.data_ptr<float>();
  for (int64_t row = 0; row < out.numel() / width; ++row) {
    const int64_t first = row * parameter.shape.back() + first_column;
    for (int64_t i = first; i < first + width; ++i) {
      *value++ = static_cast<float>(center + (orthogonal ? 1 : scale) * draw(distribution, key, i));
    }
  }
  if (orthogonal) make_orthogonal(out, scale);
  set_ones();
}

}  // namespace abreast::engine
