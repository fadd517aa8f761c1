#pragma once

#include <map>
#include <optional>

#include "apps/doctor/scanner.h"

namespace abreast::engine::doctor {

// Collects the hits of the rules' signatures, and makes findings of those that count.
class Signatures {
 public:
  Signatures();

  // What to scan for. `take` is given an index into these.
  const std::vector<std::string_view>& expressions() const { return expressions_; }
  // Returns whether the hit shows that the text is a job's log.
  bool take(size_t expression, Hit hit);

  // Whether the job got over what it printed there.
  using HasPassed = std::function<bool(Position)>;
  // Returns where each error was seen, and how deep it lies.
  std::map<Position, Depth> conclude(const HasPassed& has_passed, Findings& findings) const;

 private:
  struct Sighting {
    Position position;
    int64_t line = 0;
  };
  struct Seen {
    bool is_condition = false;
    std::vector<Sighting> sightings;
    std::optional<Hit> best;  // the first, but a log's own line is better than talk of it
  };

  size_t add(std::string_view expression);
  const Seen& seen(std::string_view expression) const;
  bool counts(const Signature& signature, const HasPassed& has_passed) const;

  std::vector<std::string_view> expressions_;
  std::map<std::string_view, size_t> indices_;
  std::vector<Seen> seen_;
};

// Notebooks and Rich show the code around a failure, with the words of errors that were not raised.
bool is_in_listing(const Hit& hit);

}  // namespace abreast::engine::doctor
