#include "speech/network.h"

#include "common/saved_model.h"
#include "speech/features.h"
#include "speech/vocabulary.h"

namespace recipes::speech {
namespace {

using abreast::Arguments;
using abreast::object;
using abreast::Value;

struct Convolution {
  // The kernel's size is given along time and along frequency.
  int64_t frames, features;
  int64_t channels;
};

struct Preset {
  std::vector<Convolution> convolutions;
  int gru_layers;
  int64_t gru_units;
  int64_t dense_units;
  double dropout;
  // This is the weight decay: `decay` times a kernel is added to that kernel's gradient.
  double decay;
  Arguments options;
};

const Preset& preset_of(const ModelConfig& config) {
  const char* const polynomial_decay = "PolynomialDecay(power=0.5,end_learning_rate=0)";
  static const std::map<std::string, Preset> presets{
      {"full",
       {.convolutions = {{11, 41, 32}, {11, 21, 64}, {11, 21, 96}},
        .gru_layers = 5,
        .gru_units = 800,
        .dense_units = 1600,
        .dropout = 0.5,
        .decay = 0.0005,
        .options = {{"learning-rate", 1e-4}, {"schedule", polynomial_decay}, {"larc", 0.001}}}},
      {"small",
       {.convolutions = {{5, 5, 16}, {3, 5, 16}},
        .gru_layers = 2,
        .gru_units = 128,
        .dense_units = 256,
        .dropout = 0.2,
        .decay = 0,
        .options = {
            {"learning-rate", 2e-3}, {"schedule", polynomial_decay}, {"global-clipnorm", 5}}}}};
  if (!presets.contains(config.preset)) throw bad_input("there is no preset {:?}", config.preset);
  return presets.at(config.preset);
}

}  // namespace

void ModelConfig::check() const {
  preset_of(*this);
  if (FeatureExtractor(sample_rate, mel_bands).count() < 1 || characters.empty())
    throw bad_input("it has no features, or no characters");
}

abreast::Model build_network(const ModelConfig& config, int64_t max_frames) {
  const Preset& preset = preset_of(config);
  const auto with_weight_decay = [&](Arguments settings,
                                     std::initializer_list<const char*> weights = {"kernel"}) {
    for (const std::string weight : weights) {
      // The gradient of Keras' L2 penalty is 2 * l2 * weight, so l2 is half the decay.
      if (preset.decay > 0)
        settings.emplace_back(weight + "_regularizer", object("L2", {{"l2", preset.decay / 2}}));
    }
    return settings;
  };
  abreast::Model model("deepspeech2-" + config.preset);
  store_config(model, kProgram, config);
  Value x = model.sequence(2 * steps_of(max_frames),
                           {FeatureExtractor(config.sample_rate, config.mel_bands).count(), 1});

  for (int i = 0; const Convolution& convolution : preset.convolutions) {
    const std::string name = fmt::format("conv{}", ++i);
    x = model.layer("Conv2D",
                    with_weight_decay({{"name", name},
                                       {"filters", convolution.channels},
                                       {"kernel_size", {convolution.frames, convolution.features}},
                                       {"strides", {i == 1 ? 2 : 1, 2}},
                                       {"padding", "same"},
                                       {"use_bias", false}}),
                    x);
    x = model.layer("BatchNormalization", {{"name", name + "_norm"}, {"momentum", 0.9}}, x);
    x = model.layer("ReLU", {{"name", name + "_relu"}}, x);
  }
  const std::vector<int64_t> shape = model.shape_of(x);
  x = model.layer("Reshape", {{"name", "steps"}, {"target_shape", {-1, shape[1] * shape[2]}}}, x);

  for (int i = 1; i <= preset.gru_layers; ++i) {
    const Arguments gru = with_weight_decay(
        {{"name", "gru"}, {"units", preset.gru_units}, {"return_sequences", true}},
        {"kernel", "recurrent"});
    x = model.layer("Bidirectional",
                    {{"name", fmt::format("gru{}", i)}, {"layer", object("GRU", gru)}}, x);
  }
  x = model.layer(
      "Dense",
      with_weight_decay({{"name", "dense"}, {"units", preset.dense_units}, {"activation", "relu"}}),
      x);
  x = model.layer("Dropout", {{"name", "dropout"}, {"rate", preset.dropout}}, x);
  model.output(model.layer(
      "Dense",
      with_weight_decay({{"name", "logits"}, {"units", Vocabulary(config.characters).blank() + 1}}),
      x));
  return model;
}

Arguments training_options(const ModelConfig& config) {
  Arguments options = preset_of(config).options;
  options.insert(options.end(),
                 {{"optimizer", "adam"}, {"batch-size", 32}, {"show-gradient-norm", true}});
  return options;
}

}  // namespace recipes::speech
