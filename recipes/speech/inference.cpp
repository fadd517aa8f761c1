// This file has the `evaluate` and `transcribe` commands, which use a trained model.

#include <numeric>

#include "common/saved_model.h"
#include "speech/commands.h"
#include "speech/dataset.h"
#include "speech/decoding.h"
#include "speech/error_rates.h"

namespace recipes::speech {
namespace {

struct Inference {
  std::vector<abreast::Flag> flags_with(abreast::Flag data) {
    return {{"MODEL", &model, "PATH", "The --out of `train`, or the weights in it"},
            std::move(data),
            {"beam-width", &beam_width, "N",
             "Search with this many prefixes (default: decode greedily)"},
            {"json", &prints_json, "", "Print JSON"},
            sample_filter.flag()};
  }

  abreast::Preparation prepare_with(const std::function<std::vector<Utterance>()>& read) const {
    const SavedModel saved(model, kProgram);
    const auto config = saved.config_as<ModelConfig>();
    saved.check_against(build_network(config, 2));
    const nlohmann::json briefing{{"design", config}, {"utterances", read()}};
    return {.briefing = serialize(briefing),
            .options = {{"batch-size", 32}},
            .facts = {{"the utterances", fingerprint(briefing["utterances"])}},
            .weights = saved.arrays};
  }

  // The utterances go through the network sorted by length, which avoids most of the padding.
  std::vector<std::string> transcribe(abreast::Trainer& trainer, const ModelConfig& config,
                                      const std::vector<Utterance>& utterances) const {
    std::vector<size_t> order(utterances.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t i) { return utterances[i].seconds(); });
    std::vector<Utterance> sorted(order.size());
    std::ranges::transform(order, sorted.begin(), [&](size_t i) { return utterances[i]; });
    const SpeechDataset dataset(config, std::move(sorted));

    abreast::Model network = build_network(config, dataset.max_frames());
    const abreast::Data data = dataset.data([&](const SpeechDataset::Sample& sample) {
      return abreast::Tensors{dataset.features_of(sample)};
    });
    const std::vector<std::string> texts =
        trainer.predict(network, data, [&](int64_t index, const abreast::Tensors& outputs) {
          const at::Tensor logits =
              outputs.front().narrow(0, 0, steps_of(dataset.frames_of({index})));
          return dataset.vocabulary().decode(beam_width > 0 ? decode_with_beam(logits, beam_width)
                                                            : decode_greedily(logits));
        });
    std::vector<std::string> hypotheses(texts.size());
    for (size_t i = 0; i < texts.size(); ++i) hypotheses[order[i]] = texts[i];
    return hypotheses;
  }

  std::string model;
  int64_t beam_width = 0;
  bool prints_json = false;
  SampleFilter sample_filter;
};

struct Evaluation : Inference {
  std::vector<abreast::Flag> flags() {
    return flags_with({"DATA", &manifest, "CSV", "With the columns wav_filename and transcript"});
  }

  // Transcripts with characters outside the vocabulary are kept, because leaving them out would
  // understate the error rates.
  abreast::Preparation prepare() const {
    return prepare_with(
        [&] { return read_manifest(manifest, sample_filter, [](const Utterance&) {}); });
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const std::vector<Utterance> utterances = briefing["utterances"];
    const std::vector<std::string> hypotheses = transcribe(trainer, briefing["design"], utterances);
    EditCounts words;
    EditCounts characters;
    auto rows = nlohmann::ordered_json::array();
    for (size_t i = 0; i < hypotheses.size(); ++i) {
      words += word_errors(utterances[i].transcript, hypotheses[i]);
      characters += character_errors(utterances[i].transcript, hypotheses[i]);
      rows.push_back({{"file", utterances[i].name},
                      {"said", utterances[i].transcript},
                      {"heard", hypotheses[i]}});
    }
    if (prints_json) {
      print_json({{"word_error_rate", words.rate()},
                  {"character_error_rate", characters.rate()},
                  {"utterances", rows}});
      return;
    }
    for (const auto& [name, errors] : {std::pair("word", words), {"character", characters}})
      fmt::print("{} error rate {:.2f}% ({} in {})\n", name, 100 * errors.rate(), errors.edits,
                 errors.length);
  }

  std::string manifest;
};

struct Transcription : Inference {
  std::vector<abreast::Flag> flags() {
    return flags_with({"SOUNDS", &files, "FILE", "WAV or FLAC"});
  }

  abreast::Preparation prepare() const {
    return prepare_with([&] {
      return sample_filter.keep_valid("the command line", std::ssize(files), [&](int64_t i) {
        return load_utterance(files[i], files[i]);
      });
    });
  }

  void run(abreast::Trainer& trainer, const nlohmann::json& briefing) const {
    const std::vector<Utterance> utterances = briefing["utterances"];
    const std::vector<std::string> hypotheses = transcribe(trainer, briefing["design"], utterances);
    auto rows = nlohmann::ordered_json::array();
    for (size_t i = 0; i < hypotheses.size(); ++i) {
      rows.push_back({{"file", utterances[i].name}, {"heard", hypotheses[i]}});
      if (!prints_json) fmt::print("{}\t{}\n", utterances[i].name, hypotheses[i]);
    }
    if (prints_json) print_json({{"utterances", rows}});
  }

  std::vector<std::string> files;
};

}  // namespace

abreast::Command evaluate_command() {
  return make_command<Evaluation>("evaluate", "Measure a model's word and character error rates",
                                  abreast::Command::Work::prediction);
}

abreast::Command transcribe_command() {
  return make_command<Transcription>("transcribe", "Print what is said in sound files",
                                     abreast::Command::Work::prediction);
}

}  // namespace recipes::speech
