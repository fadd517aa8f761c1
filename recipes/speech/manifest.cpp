#include "speech/manifest.h"

#include "speech/audio.h"
#include "speech/vocabulary.h"

namespace recipes::speech {
namespace {

// Paths are relative to the CSV's folder in Mozilla's tools, but to the working directory in
// OpenSeq2Seq, so both are tried.
Path locate(const Path& manifest, const Path& file) {
  const Path beside = manifest.parent_path() / file;
  std::error_code absent;
  return !exists(beside, absent) && exists(file, absent) ? file : beside;
}

}  // namespace

Utterance load_utterance(const std::string& name, const Path& path) {
  const Waveform waveform = read_audio(path);
  return {
      .name = name, .path = path, .samples = std::ssize(waveform.samples), .rate = waveform.rate};
}

std::vector<Utterance> read_manifest(const Path& path, const SampleFilter& sample_filter,
                                     const std::function<void(const Utterance&)>& check) {
  const std::vector<abreast::CsvRow> rows = abreast::read_csv(path, {"wav_filename", "transcript"});
  return sample_filter.keep_valid(path, std::ssize(rows), [&](int64_t i) {
    const abreast::CsvRow& row = rows[i];
    const std::string& file = row.cells[0];
    try {
      if (!row.fault.empty()) throw BadInput(row.fault);
      Utterance utterance = load_utterance(file, locate(path, file));
      utterance.transcript = normalize_whitespace(row.cells[1]);
      check(utterance);
      return utterance;
    } catch (const BadInput& fault) {
      throw bad_input("{}, line {}{}: {}", path.string(), row.line,
                      file.empty() ? "" : fmt::format(" ({})", file), fault.what());
    }
  });
}

}  // namespace recipes::speech
