#include "runtime/device/backends.h"

#include <ATen/Context.h>
#include <fmt/format.h>

#include <functional>
#include <optional>

namespace abreast::engine {
namespace {

using at::Context;

struct BackendSetting {
  std::string name;
  std::function<int64_t(Context&)> get;
  std::function<void(Context&, int64_t)> set;

  // PyTorch refuses to read one of its older TF32 switches that the newer ones contradict.
  std::optional<int64_t> read(Context& context) const try {
    return get(context);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
};

template <typename Value, typename Get>
BackendSetting plain_setting(std::string name, Get get, void (Context::*set)(Value)) {
  return {std::move(name),
          [=](Context& context) { return static_cast<int64_t>(std::invoke(get, context)); },
          [=](Context& context, int64_t value) { (context.*set)(static_cast<Value>(value)); }};
}

BackendSetting reduction_setting(std::string name,
                                 at::CuBLASReductionOption (Context::*get)() const,
                                 void (Context::*set)(bool, bool)) {
  using enum at::CuBLASReductionOption;
  return {std::move(name), [=](Context& context) { return static_cast<int64_t>((context.*get)()); },
          [=](Context& context, int64_t value) {
            const auto option = static_cast<at::CuBLASReductionOption>(value);
            (context.*set)(option == AllowReducedPrecisionWithSplitK,
                           option != DisallowReducedPrecisionDisallowSplitK);
          }};
}

BackendSetting precision_setting(const char* backend_name, const char* op_name) {
  const at::Float32Backend backend = at::str2backend(backend_name);
  const at::Float32Op op = at::str2op(op_name);
  return {
      fmt::format("{}.{}.fp32_precision", backend_name, op_name),
      [=](Context& context) { return static_cast<int64_t>(context.float32Precision(backend, op)); },
      [=](Context& context, int64_t value) {
        context.setFloat32Precision(backend, op, static_cast<at::Float32Precision>(value));
      }};
}

// A setting comes before those that it implies.
std::vector<BackendSetting> backend_settings() {
  std::vector<BackendSetting> settings{
      {"float32_matmul_precision",
       [](Context& context) { return static_cast<int64_t>(context.float32MatmulPrecision()); },
       [](Context& context, int64_t value) {
         context.setFloat32MatmulPrecision(std::array{"highest", "high", "medium"}.at(value));
       }},
      plain_setting(
          "cudnn.allow_tf32", [](Context& context) { return context.allowTF32CuDNN(); },
          &Context::setAllowTF32CuDNN),
      {"deterministic_algorithms",
       [](Context& context) {
         return (context.deterministicAlgorithms() ? 1 : 0) +
                (context.deterministicAlgorithmsWarnOnly() ? 2 : 0);
       },
       [](Context& context, int64_t value) {
         context.setDeterministicAlgorithms((value & 1) != 0, (value & 2) != 0);
       }},
      plain_setting("fill_uninitialized_memory", &Context::deterministicFillUninitializedMemory,
                    &Context::setDeterministicFillUninitializedMemory),
      plain_setting("cudnn.enabled", &Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN),
      plain_setting("cudnn.benchmark", &Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN),
      plain_setting("cudnn.benchmark_limit", &Context::benchmarkLimitCuDNN,
                    &Context::setBenchmarkLimitCuDNN),
      plain_setting("cudnn.deterministic", &Context::deterministicCuDNN,
                    &Context::setDeterministicCuDNN),
      plain_setting("mkldnn.enabled", &Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn),
      plain_setting("mkldnn.deterministic", &Context::deterministicMkldnn,
                    &Context::setDeterministicMkldnn),
      plain_setting("flash_sdp", &Context::userEnabledFlashSDP, &Context::setSDPUseFlash),
      plain_setting("mem_efficient_sdp", &Context::userEnabledMemEfficientSDP,
                    &Context::setSDPUseMemEfficient),
      plain_setting("math_sdp", &Context::userEnabledMathSDP, &Context::setSDPUseMath),
      plain_setting("cudnn_sdp", &Context::userEnabledCuDNNSDP, &Context::setSDPUseCuDNN),
      plain_setting("half_reduction_math_sdp", &Context::allowFP16BF16ReductionMathSDP,
                    &Context::setAllowFP16BF16ReductionMathSDP),
      plain_setting("preferred_blas_library", &Context::blasPreferredBackend,
                    &Context::setBlasPreferredBackend),
      plain_setting("preferred_linalg_library", &Context::linalgPreferredBackend,
                    &Context::setLinalgPreferredBackend),
      plain_setting("fp16_accumulation", &Context::allowFP16AccumulationCuBLAS,
                    &Context::setAllowFP16AccumulationCuBLAS),
      reduction_setting("fp16_reduction", &Context::allowFP16ReductionCuBLAS,
                        &Context::setAllowFP16ReductionCuBLAS),
      reduction_setting("bf16_reduction", &Context::allowBF16ReductionCuBLAS,
                        &Context::setAllowBF16ReductionCuBLAS),
      precision_setting("generic", "all")};
  for (const char* backend : {"cuda", "mkldnn"}) {
    for (const char* op : {"all", "conv", "rnn", "matmul"})
      settings.push_back(precision_setting(backend, op));
  }
  return settings;
}

}  // namespace

std::map<std::string, int64_t> read_backend_settings() {
  std::map<std::string, int64_t> values;
  Context defaults;
  for (const BackendSetting& setting : backend_settings()) {
    const std::optional<int64_t> value = setting.read(at::globalContext());
    if (value && value != setting.read(defaults)) values[setting.name] = *value;
  }
  return values;
}

void apply_backend_settings(const std::map<std::string, int64_t>& settings) {
  for (const BackendSetting& setting : backend_settings()) {
    const auto wanted = settings.find(setting.name);
    if (wanted != settings.end() && setting.read(at::globalContext()) != wanted->second)
      setting.set(at::globalContext(), wanted->second);
  }
}

}  // namespace abreast::engine
