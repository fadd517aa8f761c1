#include "speech/manifest.h"

#define CSV_IO_NO_THREAD
#include <libfccp/csv.h>

#include "speech/audio.h"
#include "speech/vocabulary.h"

namespace recipes::speech {
namespace {

struct Row {
  unsigned line = 0;
  std::string file;
  std::string transcript;
  std::string fault;
};

std::vector<Row> read_rows(const Path& path) {
  const std::string text = read_text(path);
  io::CSVReader<2, io::trim_chars<' ', '\t'>, io::double_quote_escape<',', '"'>,
                io::throw_on_overflow, io::empty_line_comment>
      reader(path.string(), text.data(), text.data() + text.size());
  try {
    reader.read_header(io::ignore_extra_column, "wav_filename", "transcript");
  } catch (const io::error::base&) {
    throw BadInput(
        fmt::format("{} does not name its columns wav_filename and transcript, once each",
                    path.string()),
        "its first line should be: wav_filename,wav_filesize,transcript");
  }
  std::vector<Row> rows;
  while (true) {
    Row row;
    try {
      if (!reader.read_row(row.file, row.transcript)) return rows;
    } catch (const io::error::too_many_columns&) {
      row.fault = "it has too many columns; a transcript with a comma needs quotes";
    } catch (const io::error::too_few_columns&) {
      row.fault = "it has too few columns";
    } catch (const io::error::escaped_string_not_closed&) {
      row.fault = "a quote is not closed on its line";
    } catch (const io::error::base& error) {
      throw BadInput(error.what());
    }
    row.line = reader.get_file_line();
    // A spreadsheet saves an empty row as commas.
    if (!row.file.empty() || !row.transcript.empty() || !row.fault.empty()) rows.push_back(row);
  }
}

// Mozilla's tools mean a path from the CSV's folder, and OpenSeq2Seq's one from where they run.
Path locate(const Path& manifest, const Path& file) {
  const Path beside = manifest.parent_path() / file;
  std::error_code absent;
  return !exists(beside, absent) && exists(file, absent) ? file : beside;
}

}  // namespace

Utterance examine_sound(const std::string& name, const Path& path) {
  const Sound sound = read_sound(path);
  return {.name = name, .path = path, .samples = std::ssize(sound.samples), .rate = sound.rate};
}

std::vector<Utterance> read_manifest(const Path& path, const Screening& screening,
                                     const std::function<void(const Utterance&)>& check) {
  const std::vector<Row> rows = read_rows(path);
  return screening.sift(path, std::ssize(rows), [&](int64_t i) {
    const Row& row = rows[i];
    try {
      if (!row.fault.empty()) throw BadInput(row.fault);
      Utterance utterance = examine_sound(row.file, locate(path, row.file));
      utterance.transcript = tidied(row.transcript);
      check(utterance);
      return utterance;
    } catch (const BadInput& fault) {
      throw bad_input("{}, line {}{}: {}", path.string(), row.line,
                      row.file.empty() ? "" : fmt::format(" ({})", row.file), fault.what());
    }
  });
}

}  // namespace recipes::speech
