#include "speech/dataset.h"

#include <numeric>

#include "common/rng.h"
#include "speech/audio.h"
#include "speech/decoding.h"

namespace recipes::speech {
namespace {

void add_noise(std::vector<float>& samples, double most, Rng rng) {
  const double power = std::inner_product(samples.begin(), samples.end(), samples.begin(), 0.0) /
                       static_cast<double>(samples.size());
  // Uniform noise between -sqrt(3) and sqrt(3) has a power of 1.
  const double peak = rng.uniform(0, most) * std::sqrt(3 * power);
  for (float& sample : samples) sample += static_cast<float>(rng.uniform(-peak, peak));
}

}  // namespace

int64_t frames_of(const Utterance& utterance, const FeatureExtractor& features, double speed) {
  return features.frames_in(
      resampled_count(utterance.samples, utterance.rate, features.rate(), speed));
}

SpeechDataset::SpeechDataset(const ModelConfig& config, std::vector<Utterance> utterances,
                             Augmentation augmentation)
    : features_(config.sample_rate, config.mel_bands),
      vocabulary_(config.characters),
      utterances_(std::move(utterances)),
      augmentation_(augmentation) {}

double SpeechDataset::speed_of(const Sample& sample) const {
  const double speed = 1 + augmentation_.speed * (static_cast<double>(sample.seed % 3) - 1);
  if (speed <= 1) return speed;
  const Utterance& utterance = utterances_[sample.index];
  const int64_t steps = steps_of(speech::frames_of(utterance, features_, speed));
  return steps_needed(vocabulary_.encode(utterance.transcript)) <= steps ? speed : 1;
}

int64_t SpeechDataset::frames_of(const Sample& sample) const {
  return speech::frames_of(utterances_[sample.index], features_, speed_of(sample));
}

int64_t SpeechDataset::max_frames() const {
  int64_t most = 1;
  for (const Utterance& utterance : utterances_)
    most = std::max(most, speech::frames_of(utterance, features_, 1 - augmentation_.speed));
  return most;
}

at::Tensor SpeechDataset::features_of(const Sample& sample) const {
  const Utterance& utterance = utterances_[sample.index];
  const Waveform waveform = read_audio(utterance.path);
  if (std::ssize(waveform.samples) != utterance.samples || waveform.rate != utterance.rate)
    throw bad_input("{} has changed since the job began", utterance.path);
  std::vector<float> samples = resample(waveform, features_.rate(), speed_of(sample));
  if (augmentation_.noise > 0) add_noise(samples, augmentation_.noise, Rng(sample.seed));
  return features_.extract(samples).unsqueeze(2);
}

abreast::Data SpeechDataset::data(MakeSample make) const {
  abreast::Data made = make_dataset(size(), std::move(make));
  made.length = [this](const Sample& sample) { return frames_of(sample); };
  return made;
}

}  // namespace recipes::speech
