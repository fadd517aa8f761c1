#include <ATen/ops/ctc_loss.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include "speech/commands.h"
#include "speech/dataset.h"
#include "speech/decoding.h"
#include "speech/error_rates.h"

namespace recipes::speech {
namespace {

using abreast::LossValue;
using abreast::Tensors;

// These are the positions of an utterance's label tensors.
constexpr size_t kCharacters = 0;
constexpr size_t kCharacterCount = 1;
constexpr size_t kStepCount = 2;

abreast::Data labelled(const SpeechDataset& dataset, bool caches) {
  const MakeSample make = [&dataset](const SpeechDataset::Sample& sample) {
    Labels labels = dataset.vocabulary().encode(dataset[sample.index].transcript);
    const at::Tensor count = at::scalar_tensor(std::ssize(labels), at::kLong);
    // One element of padding keeps the tensor non-empty when a batch has only empty transcripts.
    labels.push_back(0);
    const at::Tensor features = dataset.features_of(sample);
    return Tensors{features, at::tensor(labels), count,
                   at::scalar_tensor(steps_of(features.size(0)), at::kLong)};
  };
  return dataset.data(caches ? cached(dataset.size(), make) : make);
}

LossValue ctc_loss(const Tensors& outputs, const Tensors& labels) {
  const at::Tensor& logits = outputs.front();
  const at::Tensor losses =
      at::ctc_loss(logits.log_softmax(2).transpose(0, 1), labels[kCharacters], labels[kStepCount],
                   labels[kCharacterCount], /*blank=*/logits.size(2) - 1, at::Reduction::None);
  return {losses.sum(), losses.new_full({}, losses.size(0))};
}

abreast::LossFunction error_rate(const Vocabulary& vocabulary, decltype(word_errors)* errors_of) {
  return [&vocabulary, errors_of](const Tensors& outputs, const Tensors& labels) {
    const at::Tensor logits = outputs.front().cpu();
    const at::Tensor reference = labels[kCharacters].cpu().contiguous();
    const at::Tensor counts = labels[kCharacterCount].cpu();
    const at::Tensor steps = labels[kStepCount].cpu();
    EditCounts errors;
    for (int64_t row = 0; row < logits.size(0); ++row) {
      const std::span own(reference[row].const_data_ptr<int64_t>(), counts[row].item<int64_t>());
      const Labels hypothesis =
          decode_greedily(logits[row].narrow(0, 0, steps[row].item<int64_t>()));
      errors += errors_of(vocabulary.decode(own), vocabulary.decode(hypothesis));
    }
    return LossValue(outputs.front().new_full({}, errors.edits),
                     outputs.front().new_full({}, errors.length));
  };
}

// Prints the transcripts of three evenly spaced utterances whenever the model processes them.
void show_transcripts(abreast::Data& data, const SpeechDataset& dataset,
                      abreast::Trainer& trainer) {
  const int64_t every = (dataset.size() + 2) / 3;
  data.watch = [&, every](const std::vector<SpeechDataset::Sample>& samples,
                          const Tensors& outputs) {
    for (int64_t row = 0; row < std::ssize(samples); ++row) {
      if (samples[row].index % every != 0) continue;
      const at::Tensor logits =
          outputs.front()[row].narrow(0, 0, steps_of(dataset.frames_of(samples[row])));
      trainer.tell(fmt::format("said {:?}, heard {:?}", dataset[samples[row].index].transcript,
                               dataset.vocabulary().decode(decode_greedily(logits))));
    }
  };
}

struct Training {
  std::vector<abreast::Flag> flags() {
    return {{"DATA", &manifest, "CSV", "With the columns wav_filename and transcript"},
            {"vocabulary", &vocabulary, "FILE", "A character on each line (required)"},
            {"val-data", &validation, "CSV", "To validate on after each epoch"},
            {"preset", &config.preset, "full|small", "The network, and how it learns"},
            {"features", &features, "spectrogram|mel", "(default: spectrogram, or mel if small)"},
            {"mel-bands", &config.mel_bands, "N", "(default: 40)"},
            {"sample-rate", &config.sample_rate, "HZ", "What all sound is converted to"},
            {"max-duration", &max_duration, "SECONDS", "Leave out longer utterances"},
            {"speed-change", &augmentation.speed, "F",
             "Play a third this much faster, and a third slower"},
            {"noise", &augmentation.noise, "F",
             "Add white noise of up to this part of the sound's level"},
            {"cache", &caches, "", "Keep the features in memory; needs --speed-change 0 --noise 0"},
            sample_filter.flag()};
  }

  void resolve_config() {
    if (vocabulary.empty()) throw bad_input("--vocabulary is required");
    if (augmentation.speed > 0.5) throw bad_input("--speed-change can be at most 0.5");
    if (caches && augmentation.speed + augmentation.noise > 0)
      throw bad_input("--cache needs --speed-change 0 and --noise 0");
    const bool is_mel = features.empty() ? config.preset == "small" : features == "mel";
    if (!is_mel && config.mel_bands > 0) throw bad_input("--mel-bands needs --features mel");
    if (is_mel && config.mel_bands == 0) config.mel_bands = 40;
    config.characters = read_characters(vocabulary);
  }

  std::vector<Utterance> read(const Path& path) const {
    const FeatureExtractor extractor(config.sample_rate, config.mel_bands);
    const Vocabulary known(config.characters);
    std::vector<Utterance> utterances =
        read_manifest(path, sample_filter, [&](const Utterance& utterance) {
          const int64_t needed = steps_needed(known.encode(utterance.transcript));
          if (const int64_t steps = steps_of(frames_of(utterance, extractor)); needed > steps)
            throw bad_input("its transcript needs {} steps, and its {:.2f} s of sound make {}",
                            needed, utterance.seconds(), steps);
        });
    // Long utterances are not bad samples, so leaving them out is no error even with --strict.
    const size_t long_ones =
        std::erase_if(utterances, [&](const Utterance& u) { return u.seconds() > max_duration; });
    if (utterances.empty())
      throw bad_input("all of {} is longer than --max-duration", path.string());
    if (long_ones > 0)
      fmt::print(stderr, "{}: {} more left out, being longer than {} s\n", path.string(), long_ones,
                 max_duration);
    return utterances;
  }

  abreast::Preparation prepare() {
    resolve_config();
    const nlohmann::json briefing{
        {"design", config},
        {"train", read(manifest)},
        {"validation", validation.empty() ? std::vector<Utterance>() : read(validation)}};
    return {.briefing = serialize(briefing),
            .options = training_options(config),
            .facts = {{"the design", briefing["design"].dump()},
                      {"the utterances", fingerprint(briefing["train"])},
                      {"the utterances to validate on", fingerprint(briefing["validation"])},
                      {"--speed-change", fmt::to_string(augmentation.speed)},
                      {"--noise", fmt::to_string(augmentation.noise)}}};
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const auto resolved = briefing["design"].get<ModelConfig>();
    const SpeechDataset train_set(resolved, briefing["train"], augmentation);
    const SpeechDataset validation_set(resolved, briefing["validation"]);
    abreast::Data data = labelled(train_set, caches);
    std::optional<abreast::Data> validation_data;
    if (validation_set.size() > 0) validation_data = labelled(validation_set, caches);
    show_transcripts(validation_data ? *validation_data : data,
                     validation_data ? validation_set : train_set, trainer);

    abreast::Model model =
        build_network(resolved, std::max(train_set.max_frames(), validation_set.max_frames()));
    trainer.fit(model, data, ctc_loss, validation_data,
                {{"word_error_rate", error_rate(train_set.vocabulary(), word_errors)},
                 {"character_error_rate", error_rate(train_set.vocabulary(), character_errors)}});
  }

  std::string manifest, vocabulary, validation, features;
  ModelConfig config;
  double max_duration = 16.7;
  Augmentation augmentation{.speed = 0.1, .noise = 0.05};
  bool caches = false;
  SampleFilter sample_filter;
};

}  // namespace

abreast::Command train_command() {
  return make_command<Training>("train", "Train DeepSpeech2 on recordings and their transcripts",
                                abreast::Command::Work::training);
}

}  // namespace recipes::speech
