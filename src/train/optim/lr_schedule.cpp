#include "train/optim/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

namespace abreast::engine {
namespace {

using Curve = std::function<double(double step)>;

double length(Settings& settings, const std::string& key) {
  const double steps = settings.number(key);
  if (steps <= 0) throw settings.unsupported(key);
  return steps;
}

// From 1 down to 0.
double cosine(double fraction) {
  return (1 + std::cos(std::numbers::pi * fraction)) / 2;
}

Curve periods(Settings& settings) {
  const double steps = length(settings, "decay_steps");
  const bool staircase = settings.flag("staircase", false);
  return [=](double step) { return staircase ? std::floor(step / steps) : step / steps; };
}

Curve exponential(Settings& settings) {
  const double first = settings.number("initial_learning_rate");
  const double rate = settings.number("decay_rate");
  return
      [=, passed = periods(settings)](double step) { return first * std::pow(rate, passed(step)); };
}

Curve inverse_time(Settings& settings) {
  const double first = settings.number("initial_learning_rate");
  const double rate = settings.number("decay_rate");
  return [=, passed = periods(settings)](double step) { return first / (1 + rate * passed(step)); };
}

Curve piecewise(Settings& settings) {
  const std::vector<double> boundaries = settings.numbers("boundaries").values;
  const std::vector<double> values = settings.numbers("values").values;
  if (values.size() != boundaries.size() + 1 || !std::ranges::is_sorted(boundaries)) {
    throw bad_input("{} needs ascending boundaries, and one value more", settings.owner());
  }
  return [=](double step) {
    return values[std::ranges::lower_bound(boundaries, step) - boundaries.begin()];
  };
}

Curve polynomial(Settings& settings) {
  const double first = settings.number("initial_learning_rate");
  const double last = settings.number("end_learning_rate", 1e-4);
  const double steps = length(settings, "decay_steps");
  const double power = settings.number("power", 1);
  const bool cycles = settings.flag("cycle", false);
  return [=](double step) {
    const double end = cycles ? steps * std::max(1.0, std::ceil(step / steps)) : steps;
    return last + (first - last) * std::pow(1 - std::min(step / end, 1.0), power);
  };
}

Curve cosine_decay(Settings& settings) {
  const double first = settings.number("initial_learning_rate");
  const double steps = length(settings, "decay_steps");
  const double floor = settings.number("alpha", 0);
  const double peak = settings.number("warmup_target", first);
  const double given_warm_up = settings.number("warmup_steps", 0);
  const double warm_up = settings.has("warmup_target") ? given_warm_up : 0;
  return [=](double step) {
    if (step < warm_up) return std::lerp(first, peak, step / warm_up);
    return peak * std::lerp(floor, 1.0, cosine(std::min((step - warm_up) / steps, 1.0)));
  };
}

Curve cosine_restarts(Settings& settings) {
  const double first = settings.number("initial_learning_rate");
  const double steps = length(settings, "first_decay_steps");
  const double longer = settings.number("t_mul", 2);
  const double lower = settings.number("m_mul", 1);
  const double floor = settings.number("alpha", 0);
  if (longer < 1) throw settings.unsupported("t_mul");
  return [=](double step) {
    double fraction = step / steps;
    double restarts = std::floor(fraction);
    if (longer == 1) {
      fraction -= restarts;
    } else {
      restarts = std::floor(std::log1p(fraction * (longer - 1)) / std::log(longer) + 1e-12);
      const double period = std::pow(longer, restarts);
      fraction = (fraction - (period - 1) / (longer - 1)) / period;
    }
    return first * std::lerp(floor, 1.0, std::pow(lower, restarts) * cosine(fraction));
  };
}

}  // namespace

RateSchedule read_schedule(Settings settings) {
  const std::map<std::string, Curve (*)(Settings&)> readers{
      {"CosineDecay", cosine_decay},         {"CosineDecayRestarts", cosine_restarts},
      {"ExponentialDecay", exponential},     {"InverseTimeDecay", inverse_time},
      {"PiecewiseConstantDecay", piecewise}, {"PolynomialDecay", polynomial}};
  const auto reader = readers.find(settings.class_name());
  if (reader == readers.end()) {
    std::string hint = "give a constant --learning-rate, or a --schedule of:";
    for (const auto& [name, read] : readers) hint += " " + name;
    throw bad_input("{} is not supported", settings.owner()).with_hint(hint);
  }
  const Curve curve = reader->second(settings);
  settings.skip({"name"});
  settings.finish();
  return [=](int64_t updates) { return curve(static_cast<double>(updates)); };
}

}  // namespace abreast::engine
