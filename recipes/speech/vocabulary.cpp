#include "speech/vocabulary.h"

#include <utf8.h>

#include <sstream>

namespace recipes::speech {

Vocabulary::Vocabulary(const std::string& characters) : characters_(utf8::utf8to32(characters)) {}

Labels Vocabulary::encode(const std::string& text) const {
  Labels labels;
  for (const char32_t character : utf8::utf8to32(text)) {
    const size_t place = characters_.find(character);
    if (place == std::u32string::npos) {
      throw bad_input("the character {:?} (U+{:04X}) is not in the vocabulary",
                      utf8::utf32to8(std::u32string{character}), uint32_t{character});
    }
    labels.push_back(static_cast<int64_t>(place));
  }
  return labels;
}

std::string Vocabulary::decode(std::span<const int64_t> labels) const {
  std::u32string text;
  for (const int64_t label : labels) text += characters_.at(label);
  return normalize_whitespace(utf8::utf32to8(text));
}

std::string read_characters(const Path& path) {
  std::string characters;
  for (int number = 0; const std::string& line : abreast::read_lines(path)) {
    ++number;
    if (line.empty() || line.starts_with('#')) continue;
    std::string character = trimmed(line);
    if (character.empty()) character = " ";
    // A spreadsheet puts quotes around a delimiter, and doubles a quotation mark.
    if (character == R"("""")" ||
        (character.size() == 3 && character[0] == '"' && character[2] == '"'))
      character = character.substr(1, 1);
    if (character == "\\#") character = "#";
    if (utf8::distance(character.begin(), character.end()) != 1)
      throw bad_input("{}, line {}: expected one character, not {:?}", path.string(), number, line);
    // Once the space is in the vocabulary, further lines of only spaces count as blank lines.
    if (character == " " && characters.find(' ') != std::string::npos) continue;
    if (characters.find(character) != std::string::npos)
      throw bad_input("{}, line {}: {:?} is there twice", path.string(), number, character);
    characters += character;
  }
  if (characters.empty()) throw bad_input("{} has no characters", path.string());
  return characters;
}

std::string normalize_whitespace(const std::string& transcript) {
  std::istringstream words(transcript);
  std::string text;
  for (std::string word; words >> word;) text += (text.empty() ? "" : " ") + word;
  return text;
}

}  // namespace recipes::speech
